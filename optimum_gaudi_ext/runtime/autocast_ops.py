"""Gives autocast on the HPU CUDA's rules for the operators on which the SDK's lists lose precision.

Models are written for those rules: Transformers makes rotary angles with a bare `mul`, which the
SDK would run in bf16. This goes through torch's dispatcher, so it also works after the SDK's load.
"""

import functools
import warnings
from typing import Any

import torch
from torch.utils import _pytree

from optimum_gaudi_ext.planning.precision import FP32_OPS, UNCAST_OPS
from optimum_gaudi_ext.runtime import autocast_lists

_KEY = "AutocastHPU"


@functools.cache
def correct_default_lists() -> torch.library.Library:
    """An operator that the user's own lists name stays as listed. The cache keeps the kernels."""
    exported, declared = autocast_lists.current()
    lists = (
        exported.bf16 if declared.bf16 is None else declared.bf16,
        declared.fp32,
        exported.fp32,
    )
    listed = {name for names in lists for name in names or ()}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in sorted({*UNCAST_OPS, *FP32_OPS} - listed):
            for operator in _overloads(name):
                in_fp32 = functools.partial(_run_in_fp32, operator)
                kernel = in_fp32 if name in FP32_OPS else torch.library.fallthrough_kernel
                library.impl(operator, kernel, _KEY)
    return library


def _overloads(name: str) -> list[Any]:
    """Those that the dispatcher runs, without the `out=` forms, which autocast leaves alone."""
    packet = getattr(torch.ops.aten, name)
    operators = (getattr(packet, overload) for overload in packet.overloads())
    return [
        operator
        for operator in operators
        if torch._C._dispatch_has_kernel(operator.name()) and not operator._schema.is_mutable
    ]


def _run_in_fp32(operator: Any, *positional: Any, **keywords: Any) -> Any:
    positional, keywords = _pytree.tree_map_only(torch.Tensor, _widened, (positional, keywords))
    with torch.autocast("hpu", enabled=False):
        return operator(*positional, **keywords)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
