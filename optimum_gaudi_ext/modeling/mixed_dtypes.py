"""Lets a model run without autocast where we have widened some of its 16-bit layers to fp32.

Such a layer then takes and gives 16 bits, as it did when it was loaded.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from optimum_gaudi_ext.modeling.introspection import outermost_stock_model

HALF = (torch.bfloat16, torch.float16)


def bridge(model: torch.nn.Module, widened: Iterable[torch.Tensor]) -> None:
    whole, known = outermost_stock_model(model) or model, set(map(id, widened))
    for layer in model.modules() if known and _half_dtype(whole) else ():
        is_widened = any(id(weight) in known for weight in layer.parameters(recurse=False))
        is_last = not any(True for child in layer.children() for _ in child.parameters())
        if is_widened and is_last and _widen not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_widen)
            layer.register_forward_hook(functools.partial(_narrow, whole), prepend=True)


def _widen(layer: Any, given: tuple[Any, ...]) -> Any:
    if not (_is_alone(layer, given) and given[0].dtype in HALF):
        return None
    wide = given[0].float()
    wide.given_dtype = given[0].dtype
    return wide, *given[1:]


def _narrow(model: Any, layer: Any, given: tuple[Any, ...], output: Any) -> Any:
    if not _is_alone(layer, given):
        return None
    is_embedding = not given[0].is_floating_point()
    dtype = _half_dtype(model) if is_embedding else getattr(given[0], "given_dtype", None)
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


def _half_dtype(model: torch.nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in model.parameters() if weight.dtype in HALF), None)
