"""One cast for an input that several linear layers read, such as attention's three projections.

Autocast shares only its casts of weights. It copies any other input for each layer, and keeps each
copy for the backward pass.
"""

from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import forward_replacement


def forward(self: Any, input: torch.Tensor) -> Any:
    casts = input.device.type == "hpu" and torch.is_autocast_enabled("hpu")
    # A leaf and its cast would keep each other alive.
    trains = input.grad_fn is not None and torch.is_grad_enabled()
    if casts and trains and input.dtype == torch.float32 and not torch.compiler.is_compiling():
        key = (input._version, torch.get_autocast_dtype("hpu"))
        if vars(input).get("cast_for") != key:
            vars(input).update(cast_for=key, cast=input.to(key[1]))
        input = vars(input)["cast"]
    return type(self).forward(self, input)


def matches(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear


# As a kernel, it is left out where the Gaudi config's own lists say what to cast.
SHARED_CASTS = forward_replacement("shared_casts", matches, forward, examples=lambda _: ())
