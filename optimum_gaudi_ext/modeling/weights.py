"""The dtype in which weights are held, and their ties."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from optimum_gaudi_ext.modeling.mixed_dtypes import HALF, bridge
from optimum_gaudi_ext.modeling.walks import modules_of
from optimum_gaudi_ext.planning.plan import Plan


def cast_weights(model: torch.nn.Module, plan: Plan) -> None:
    if plan.trained_weights == "bf16":
        hold_all_in_bf16(model)
    widen_trainable(model, plan)


def widen_trainable(model: torch.nn.Module, plan: Plan, optimizers: Iterable[Any] = ()) -> None:
    """bf16 has 8 bits of precision, so a weight in it loses each update below about 0.3% of it."""
    if plan.trained_weights != "fp32" or not _trains_half(model):
        return
    narrow = [w for w in model.parameters() if w.requires_grad and w.dtype in HALF]
    if plan.mixed_precision == "no":  # Without autocast, all layers must agree.
        narrow = [w for w in (*model.parameters(), *model.buffers()) if w.dtype in HALF]  # type: ignore[misc]
    for weight in narrow:
        cast(weight, torch.float32)
        for optimizer in optimizers:  # A resume loads the moments in their weight's dtype.
            state = getattr(optimizer, "state", {}).get(weight, {})
            state |= {k: v.float() for k, v in state.items() if getattr(v, "dtype", 0) in HALF}
    bridge(model, narrow)


def _trains_half(model: torch.nn.Module) -> bool:
    held = (w for module in modules_of(model) for w in module._parameters.values())
    return any(w is not None and w.requires_grad and w.dtype in HALF for w in held)


def hold_all_in_bf16(model: torch.nn.Module) -> None:
    """All but those that the model says must stay in fp32."""
    kept = {
        name
        for module in model.modules()
        for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    }
    for name, weight in model.named_parameters():
        if weight.dtype in (torch.float32, torch.float16) and not any(k in name for k in kept):
            cast(weight, torch.bfloat16)


def cast(weight: torch.Tensor, dtype: torch.dtype) -> None:
    """The same object, so that ties and the user's own optimizer still hold."""
    gradient, weight.grad = weight.grad, None
    weight.data = weight.data.to(dtype)
    weight.grad = None if gradient is None else gradient.to(dtype)


class TiedWeights:
    """Which parameters are one. A move to the HPU in lazy mode can part them.

    Unlike `tie_weights()`, this never ties what the checkpoint left apart.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        owners = defaultdict(list)
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                owners[weight].append((module, name))
        self._groups = [group for group in owners.values() if len(group) > 1]

    def restore(self) -> None:
        for (first_module, first_name), *others in self._groups:
            for module, name in others:
                setattr(module, name, getattr(first_module, first_name))
