"""One cast for an input that several linear layers read, such as attention's three projections.

Autocast shares only its casts of weights. It copies any other input for each layer, and keeps each
copy for the backward pass.
"""

import weakref
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import forward_replacement
from optimum_gaudi_ext.modeling.shared_work import made_of, opaque
from optimum_gaudi_ext.planning.plan import Plan


def forward(self: Any, input: torch.Tensor) -> Any:
    trains = input.requires_grad and input.dtype == torch.float32 and torch.is_grad_enabled()
    if trains and input.device.type == "hpu" and torch.is_autocast_enabled("hpu"):
        input = _cast(input, torch.get_autocast_dtype("hpu"), torch.compiler.is_compiling())
    return type(self).forward(self, input)


@opaque
def _cast(input: torch.Tensor, dtype: torch.dtype, is_traced: bool) -> torch.Tensor:
    """Shared only while autograd holds it anyway, so that it takes no memory of its own."""
    if input.is_leaf:  # It may outlive the step.
        return input.to(dtype)
    casts, key = made_of.setdefault(input, {}), (input._version, dtype)
    cast: torch.Tensor | None = casts[key]() if key in casts else None
    if cast is None:
        cast = input.to(dtype)
        casts[key] = (lambda: cast) if is_traced else weakref.ref(cast)
    return cast


def matches(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear


def _why_not(plan: Plan) -> str | None:
    return "nothing is cast without --bf16" if plan.mixed_precision == "no" else None


# As a kernel, it is left out where the Gaudi config's own lists say what to cast.
SHARED_CASTS = forward_replacement(
    "shared_casts", matches, forward, examples=lambda _: (), why_not=_why_not
)
