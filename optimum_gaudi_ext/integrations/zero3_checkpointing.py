"""Gradient checkpointing under ZeRO-3 before DeepSpeed 0.19.3, and so with Intel's fork.

Those releases take a recomputation for a forward pass that will get a backward pass of its own, and
keep each layer gathered while they wait for it. They also empty a frozen weight in place, which
torch takes for a changed shape. Reentrant checkpointing has neither fault, but it gives no gradient
to a router's loss, nor to adapters whose input needs none.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

_FUNCTION = "_gradient_checkpointing_func"
_AWAITED_PASSES = ("ds_grads_remaining", "applied_pre_backward_ref_cnt")


def mend_checkpointing(model: torch.nn.Module) -> None:
    """By hooks, since checkpointing may be turned on later, and TRL calls a model's parts."""
    if Version(metadata.version("deepspeed")).release >= (0, 19, 3):
        return
    for part in model.modules():
        can_checkpoint = getattr(part, "supports_gradient_checkpointing", False)
        if can_checkpoint and _mend_layers not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_mend_layers)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mend_layers(model: torch.nn.Module, _: Any) -> None:
    for layer in model.modules():
        stock: Any = vars(layer).get(_FUNCTION)
        settings = getattr(stock, "keywords", {})
        if settings.get("use_reentrant") is False and stock.func is not _checkpoint:
            vars(layer)[_FUNCTION] = functools.partial(_checkpoint, stock, layer, **settings)


def _checkpoint(
    stock: Any, layer: torch.nn.Module, function: Callable[..., Any], /, *inputs: Any, **named: Any
) -> Any:
    if named["use_reentrant"]:  # fp8 asks for that.
        return stock(function, *inputs, **named)
    has_run = False

    def run(*positional: Any, **keywords: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*positional, **keywords)
        with _uncounted(layer):
            return function(*positional, **keywords)

    if not all(weight.requires_grad for weight in layer.parameters()):
        named["determinism_check"] = "none"  # Each is gathered again before it is used.
    return stock(run, *inputs, **named)


@contextmanager
def _uncounted(layer: torch.nn.Module) -> Iterator[None]:
    parts = [vars(part) for part in layer.modules()]
    before = [{name: part.get(name, 0) for name in _AWAITED_PASSES} for part in parts]
    try:
        yield
    finally:  # Torch ends a recomputation by an exception.
        for part, counts in zip(parts, before, strict=True):
            part.update(counts)
