"""The chunked loss in a hand-written loop, where nobody can tell whether the logits will be read.

The model returns a tensor that is computed at its first use, from the head as it was.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from optimum_gaudi_ext.modeling.chunked_loss import Logits
from optimum_gaudi_ext.planning.messages import GaudiError

_KNOWN_BEFOREHAND = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
}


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


def with_deferred_logits(output: Any) -> Any:
    """None if a model's output has no promise of logits."""
    promises = any(isinstance(leaf, Logits) for leaf in _pytree.tree_leaves(output))
    return _pytree.tree_map_only(Logits, _deferred, output) if promises else None
