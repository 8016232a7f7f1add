"""The chunked loss in a hand-written loop, where nobody can tell whether the logits will be read.

The model returns a tensor that is computed at its first use, from the head as it was.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils import _pytree

from optimum_gaudi_ext.modeling import chunked_loss
from optimum_gaudi_ext.modeling.chunked_loss import Logits
from optimum_gaudi_ext.planning.messages import GaudiError

_KNOWN_BEFOREHAND = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
}
_calls: list[ExitStack] = []  # Of prepared models, the innermost last.


class DeferredLogits(torch.Tensor):
    computed: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function in (torch.Tensor.retain_grad, torch.Tensor.register_hook):
            raise GaudiError(
                "The model's loss is computed in chunks, so its gradient does not pass through "
                'these logits. Give GaudiAccelerator skip_replacements=["chunked_loss"].'
            )
        if function not in _KNOWN_BEFOREHAND:
            return cls.__torch_dispatch__(function, (), given, named)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*given, **(named or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        given, named = _pytree.tree_map_only(cls, lambda x: x.computed(), (given, named or {}))
        return function(*given, **named)


class _Deferring(torch.autograd.Function):
    """A custom autograd function takes a tensor as it is, so this one has a gradient of its own."""

    @staticmethod
    def forward(ctx: Any, like: Logits, make: Any, *inputs: torch.Tensor) -> Any:
        ctx.make, ctx.inputs = make, inputs
        settings = {"dtype": like.dtype, "device": like.device}
        return torch.Tensor._make_wrapper_subclass(DeferredLogits, like.shape, **settings)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in ctx.inputs]
        ctx.make(*leaves).backward(gradient)
        return None, None, *(leaf.grad for leaf in leaves)


def _deferred(promise: Logits) -> torch.Tensor:
    if promise.whole is not None:
        return promise.whole
    head, tracks = promise.head, torch.is_grad_enabled()

    def make(hidden: Any, *weights: Any) -> Any:
        with torch.set_grad_enabled(tracks), torch.autocast("hpu", enabled=False):
            given = (x.to(promise.product_dtype) for x in (hidden, *weights))
            return promise.finished(torch.nn.functional.linear(*given))

    # Copies of those that train, since the loop may read the logits after the optimizer's step.
    weights = (x for x in (head.weight, head.bias) if x is not None)
    kept = [x.to(promise.product_dtype, copy=True) if x.requires_grad else x for x in weights]
    logits: DeferredLogits = _Deferring.apply(promise, make, promise.hidden, *kept)  # type: ignore[no-untyped-call]
    logits.computed = functools.cache(functools.partial(make, promise.hidden, *kept))
    return logits


def install(wrapped: torch.nn.Module, cuts_graphs: bool) -> None:
    """Hooks on the outermost wrapper, so that they are not compiled."""
    if _after not in wrapped._forward_hooks.values():
        wrapped.register_forward_pre_hook(functools.partial(_before, cuts_graphs), with_kwargs=True)
        wrapped.register_forward_hook(_after, prepend=True, always_call=True)


def _before(cuts_graphs: bool, wrapped: Any, _: Any, batch: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():  # The user has compiled it once more.
        return
    _calls.append(call := ExitStack())
    if batch.get("labels") is not None:
        model = getattr(wrapped, "_orig_mod", wrapped)
        model = getattr(model, "module", model)  # Below DDP or DeepSpeed.
        call.enter_context(chunked_loss.logits_unneeded(model, wrapped, cuts_graphs, True))


def _after(_: Any, __: Any, output: Any) -> Any:
    if torch.compiler.is_compiling() or not _calls:
        return None
    _calls.pop().close()
    promises = any(isinstance(leaf, Logits) for leaf in _pytree.tree_leaves(output))
    return _pytree.tree_map_only(Logits, _deferred, output) if promises else None
