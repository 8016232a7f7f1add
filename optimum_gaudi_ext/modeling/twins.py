"""Finds a trainer's other models, and has one that is built like the trained one compute alike."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import stock_model, stock_models
from optimum_gaudi_ext.modeling.mixed_dtypes import HALF, bridge
from optimum_gaudi_ext.modeling.weights import cast, hold_all_in_bf16
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.plan import Plan

# What compiling and PEFT put into the name of a weight that is the model's own.
_WRAPPING = re.compile(r"\b(_orig_mod|base_layer|original_module|modules_to_save\.\w+)\.")


def models_in(values: Iterable[Any]) -> Iterator[torch.nn.Module]:
    """Also those in a list or a dict."""
    for value in values:
        held = value.values() if isinstance(value, dict) else value
        for one in held if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(one, torch.nn.Module):
                yield one


def others_in(attributes: Mapping[str, Any], model: Any) -> list[Any]:
    """The outermost Transformers models in these that have weights of their own.

    All ranks call this. One that only some of them hold is left out, as they prepare it together.
    """
    known, found = set(map(id, () if model is None else model.parameters())), {}
    for name, value in attributes.items():
        parts = (part for holder in models_in([value]) for part in stock_models(holder))
        for place, part in enumerate(parts):
            if not (weights := set(map(id, part.parameters()))) <= known:
                known |= weights
                found[name, place] = part
    shared = set(found).intersection(*CpuGroup().gather(set(found)))
    return [found[key] for key in sorted(shared)]


def is_twin(other: Any, model: Any) -> bool:
    """Whether it has each of its weights in `model` too, by name and shape, and is not that."""
    if other is model or type(_inner(other)) is not type(_inner(model)):
        return False
    mine, theirs = _weights(model), _weights(other)
    own = {id(weight) for _, weight in mine}
    shapes = {name: weight.shape for name, weight in mine}
    is_alike = all(shapes.get(name) == weight.shape for name, weight in theirs)
    return is_alike and any(id(weight) not in own for _, weight in theirs)


def cast_like(other: Any, model: Any, plan: Plan, may_narrow: bool) -> None:
    """One fp32 embedding is enough to change the dtype, and the rounding, of all that follows.

    `other` may be `model` itself, whose reference has PEFT's frozen copies of trained layers.
    """
    if plan.trained_weights == "bf16" and may_narrow:
        hold_all_in_bf16(other)
    if plan.trained_weights != "fp32":
        return
    wide = {name for name, weight in _tensors(model) if weight.dtype == torch.float32}
    narrow = [weight for name, weight in _tensors(other) if name in wide and weight.dtype in HALF]
    for weight in narrow:
        cast(weight, torch.float32)
    bridge(other, narrow)


def cast_alike(models: Iterable[Any], plan: Plan) -> None:
    """These models, and those within them: one module may hold both a student and its teacher."""
    parts = dict.fromkeys(part for one in models for part in (one, *stock_models(one)))
    for one, other in itertools.product(parts, repeat=2) if plan.trained_weights == "fp32" else ():
        if one is other or is_twin(one, other):
            cast_like(one, other, plan, may_narrow=False)


def use_autocast(other: Any, accelerator: Any) -> None:
    """Accelerate has given it to each model that it prepared, and to no teacher of a subclass."""
    if accelerator.native_amp and not any("_original_forward" in vars(m) for m in other.modules()):
        accelerator.prepare_model(other, device_placement=False, evaluation_mode=True)


def _inner(model: Any) -> Any:
    return stock_model(model) or getattr(model, "_orig_mod", model)


def _weights(model: Any) -> list[tuple[str, Any]]:
    return [(_WRAPPING.sub("", name), weight) for name, weight in _inner(model).named_parameters()]


def _tensors(model: Any) -> list[tuple[str, Any]]:
    buffers = _inner(model).named_buffers()
    return _weights(model) + [(_WRAPPING.sub("", name), buffer) for name, buffer in buffers]
