"""A causal language model's loss, a chunk of tokens at a time, so that no logits are kept.

The model's own forward pass runs. Its head returns a promise of logits, which notes any scaling
and soft-capping, and the loss function works through that. Any other use computes them in full.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from optimum_gaudi_ext.modeling.experts import product_dtype
from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL, is_stock_class, stock_model
from optimum_gaudi_ext.modeling.replacement import Replacement
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.runtime.attributes import swapped

# Of fp32 logits. Chunks cost one more product with the head, which smaller logits don't repay.
LEAST_BYTES = 256 * 2**20
_MOST_BYTES_IN_A_CHUNK = 512 * 2**20
_LEAST_CHUNKS = 12  # The stock loss holds about three times its logits.
_READ_NO_LOGITS = ("deepspeed.", "torch.distributed.", "optimum_gaudi_ext.")


class _Logits:
    def __init__(self, head: Any, hidden: Any, like: torch.Tensor, steps: Any = ()) -> None:
        self.head, self.hidden, self._like, self._steps = head, hidden, like, steps
        self.device, self.dtype = hidden.device, like.dtype
        self.shape, self.size = like.shape, like.size
        self.whole: torch.Tensor | None = None

    def finished(self, logits: Any) -> Any:
        """What the model has made of these results of its head."""
        for function, given in self._steps:
            logits = function(logits, *given)
        return logits

    def tensor(self) -> torch.Tensor:
        if self.whole is None:
            self.whole = self.finished(self.head(self.hidden))
        return self.whole

    def _then(self, function: Callable[..., Any], *given: Any) -> Any:
        """For a function of each logit by itself."""
        if self.whole is not None or not all(isinstance(x, int | float) for x in given):
            return function(self.tensor(), *_computed(given))
        steps = (*self._steps, (function, given))
        return _Logits(self.head, self.hidden, function(self._like, *given), steps)

    def __mul__(self, factor: Any) -> Any:
        return self._then(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._then(operator.truediv, divisor)

    def float(self) -> Any:
        return self._then(torch.Tensor.float)

    def __add__(self, other: Any) -> Any:
        return self._then(operator.add, other)

    def tanh(self) -> Any:
        return self._then(torch.tanh)

    def contiguous(self) -> Any:
        return self._then(torch.Tensor.contiguous)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function is torch.tanh and not named:
            return given[0]._then(torch.tanh)
        return function(*_computed(given), **_computed(named or {}))


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *given: getattr(self.tensor(), name)(*_computed(given))


# Python looks for operators on the class, and not through `__getattr__`.
for _name in """
    abs bool eq float floordiv ge getitem gt iter le len lt matmul mod ne neg pos pow radd
    rfloordiv rmatmul rmod rpow rsub rtruediv setitem sub
""".split():  # noqa: SIM905
    setattr(_Logits, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def _computed(values: Any) -> Any:
    return _pytree.tree_map_only(_Logits, _Logits.tensor, values)


class _Head:
    """Stands where the model looks for its head."""

    def __init__(self, head: Any, vocabulary: int) -> None:
        self._head, self._vocabulary = head, vocabulary

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: torch.Tensor) -> Any:
        shape = (*hidden.shape[:-1], self._vocabulary)
        if 4 * math.prod(shape) < LEAST_BYTES:
            return self._head(hidden)
        like = torch.empty(shape, dtype=product_dtype(hidden), device="meta")
        return _Logits(self._head, hidden, like)


def _loss(
    cuts_graphs: bool,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORED_LABEL,
    shift_labels: Any = None,
    **_: Any,
) -> Any:
    if not isinstance(logits, _Logits) or logits.whole is not None:
        given = (labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(_computed(logits), *given)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets, project = shift_labels.flatten(), logits.head.forward

    def of_chunk(hidden: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        if cuts_graphs:  # Or the graph's compiler may hold all chunks at once.
            card.mark_step()
        # With the cache, the chunks' gradients would be summed in the weights' bf16 copy.
        device = hidden.device.type
        dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        with torch.autocast(device, dtype, is_on, cache_enabled=False):
            scores = logits.finished(project(hidden)).float()
        return torch.nn.functional.cross_entropy(
            scores, wanted, ignore_index=ignore_index, reduction="sum"
        )

    def of_all(hidden: torch.Tensor) -> torch.Tensor:
        count = max(_LEAST_CHUNKS, math.ceil(4 * math.prod(logits.shape) / _MOST_BYTES_IN_A_CHUNK))
        chunks = zip(hidden.flatten(0, -2).chunk(count), targets.chunk(count), strict=True)
        sums = [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(sums).sum()

    # As one call of the head, around which ZeRO-3 and FSDP gather its weight.
    with swapped(logits.head, "forward", of_all):
        total = logits.head(logits.hidden)
    if num_items_in_batch is None:
        return total / (targets != ignore_index).sum()
    return total / torch.as_tensor(num_items_in_batch, device=total.device)


@contextmanager
def logits_unneeded(model: Any, cuts_graphs: bool) -> Iterator[None]:
    """Around a forward pass of which only the loss is used."""
    inner = stock_model(model)
    vocabulary = getattr(inner, "chunked_loss_vocabulary", None)
    if not (vocabulary and inner.loss_function is ForCausalLMLoss) or _is_watched(
        model, inner, inner.lm_head
    ):
        yield
        return
    vars(inner)["lm_head"] = _Head(inner.lm_head, vocabulary)
    try:
        with swapped(inner, "_loss_function", functools.partial(_loss, cuts_graphs)):
            yield
    finally:
        del vars(inner)["lm_head"]


def _is_watched(model: Any, inner: Any, head: Any) -> bool:
    """A hook might keep the logits, or hand them to code that takes nothing but a tensor."""
    hooks = (hook for module in (model, inner, head) for hook in module._forward_hooks.values())
    return any(part._forward_hooks for part in head.modules() if part is not head) or not all(
        getattr(hook, "__module__", "").startswith(_READ_NO_LOGITS) for hook in hooks
    )


def _matches(model: Any) -> bool:
    """A subclass may do anything with the logits."""
    return (
        getattr(model, "lm_head", None) is not None
        and is_stock_class(model)
        and hasattr(model.lm_head, "out_features")
        and model.loss_function is ForCausalLMLoss
    )


def _apply(model: Any) -> None:
    model.chunked_loss_vocabulary = model.lm_head.out_features


def _undo(model: Any) -> None:
    vars(model).pop("chunked_loss_vocabulary", None)


CHUNKED_LOSS = Replacement("chunked_loss", _matches, _apply, _undo, is_kernel=False)
