"""Lets a model run without autocast where we have widened some of its 16-bit layers to fp32.

Such a layer then takes and gives 16 bits, as it did when it was loaded.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

HALF = (torch.bfloat16, torch.float16)


def bridge(model: torch.nn.Module, widened: Iterable[torch.Tensor]) -> None:
    if not (known := set(map(id, widened))):
        return
    layers = [layer for layer in model.modules() if _half_dtype(layer)]
    # It shows whether the model is still in 16 bits. A copy of a hooked layer copies it too.
    witness = min(layers, key=lambda x: sum(map(torch.numel, x.parameters())), default=None)
    for layer in model.modules() if layers else ():
        is_widened = any(id(weight) in known for weight in layer.parameters(recurse=False))
        is_last = not any(True for child in layer.children() for _ in child.parameters())
        if is_widened and is_last and _widen not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_widen)
            layer.register_forward_hook(functools.partial(_narrow, witness), prepend=True)


def _widen(layer: Any, given: tuple[Any, ...]) -> Any:
    if not (_is_alone(layer, given) and given[0].dtype in HALF):
        return None
    wide = given[0].float()
    wide.given_dtype = given[0].dtype
    return wide, *given[1:]


def _narrow(witness: Any, layer: Any, given: tuple[Any, ...], output: Any) -> Any:
    if not _is_alone(layer, given):
        return None
    is_embedding = not given[0].is_floating_point()
    dtype = _half_dtype(witness) if is_embedding else getattr(given[0], "given_dtype", None)
    if dtype is None:
        return None
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, output
    )


def _is_alone(layer: Any, given: tuple[Any, ...]) -> bool:
    """Whether it is still wide, and autocast does not see to that."""
    if not (given and torch.is_tensor(given[0])) or given[0].is_meta:
        return False
    if torch.is_autocast_enabled(given[0].device.type):
        return False
    return any(weight.dtype == torch.float32 for weight in layer.parameters())


def _half_dtype(layer: torch.nn.Module) -> torch.dtype | None:
    weights = layer.parameters(recurse=False)
    return next((weight.dtype for weight in weights if weight.dtype in HALF), None)
