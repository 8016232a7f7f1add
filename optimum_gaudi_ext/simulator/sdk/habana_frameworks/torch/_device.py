"""Loads the native device, with the settings that are fixed from here on."""

import atexit
import os
import time

import torch

from habana_frameworks.torch._autocast import read_policies
from optimum_gaudi_ext.simulator import events
from optimum_gaudi_ext.simulator.build import native_library
from optimum_gaudi_ext.simulator.switch import card_count

LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
CARDS = card_count()
GENERATION = os.environ.get("GAUDI_SIMULATOR_DEVICE", "GAUDI2")
IS_INTELS_TORCH = os.environ.get("GAUDI_SIMULATOR_STOCK_TORCH") != "1"

if LAZY and not IS_INTELS_TORCH:
    raise AssertionError(f"Lazy mode does not run on stock torch {torch.__version__}.")

torch.ops.load_library(str(native_library()))
native = torch.ops.gaudi_simulator
generator = torch.Generator()
generator.seed()
native.install(CARDS > 0, LAZY, read_policies(), generator)


@atexit.register
def _let_the_autograd_thread_finish() -> None:
    """It needs the GIL to free the last backward pass, and asking for that later aborts Python."""
    if any(native.counts()):
        time.sleep(0.1)


# An operator defined here for the CPU takes hpu tensors too, and counts as one.
fused_operators = torch.library.Library("gaudi_simulator", "FRAGMENT")

events.torch_has_loaded()  # In case torch's autoloading is off.
if events.listener is not None:
    fused_operators.impl("announce", events.listener.device_event, "CPU")
    native.start_announcing()


def _one_hot(indices: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    classes = int(indices.max()) + 1 if num_classes == -1 else num_classes
    return indices.new_zeros((*indices.shape, classes)).scatter_(-1, indices[..., None], 1)


# The SDK has a kernel for it. Older torch's own reads the indices, to check their range.
_aten = torch.library.Library("aten", "IMPL")
if torch.__version__ < "2.13":
    _aten.impl("one_hot", _one_hot, "AutogradHPU")
