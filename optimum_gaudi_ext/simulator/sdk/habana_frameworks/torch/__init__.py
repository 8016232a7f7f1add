"""Importing this is the point of no return: it fixes the mode and the autocast lists."""

import os
import sys

import torch

from habana_frameworks.torch import _device, _experts, _nf4, _wrappers, core, distributed, hpu
from habana_frameworks.torch.distributed import hccl
from habana_frameworks.torch.utils.internal import is_lazy

__all__ = ["_experts", "_nf4", "core", "distributed", "hpu", "is_torch_fork"]

is_torch_fork = _device.IS_INTELS_TORCH

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
torch._register_device_module("hpu", hpu)
_wrappers.install()
hccl.initialize_distributed_hpu()

print(
    f"SIMULATED GAUDI ({'lazy' if is_lazy() else 'eager'} mode): hpu:0 is this machine's CPU. "
    "No card is used, and timings say nothing about one.",
    file=sys.stderr,
)
