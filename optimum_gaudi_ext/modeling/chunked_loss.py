"""A causal language model's loss, a chunk of tokens at a time, so that no logits are kept.

The model's own forward pass runs. Its head returns a promise of logits, which notes any scaling
and soft-capping, and the loss function works through that. Any other use computes them in full.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch.nn import Linear
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from optimum_gaudi_ext.modeling.experts import product_dtype
from optimum_gaudi_ext.modeling.introspection import (
    IGNORED_LABEL,
    is_stock_class,
    outermost_stock_model,
    stock_model,
    stock_models,
)
from optimum_gaudi_ext.modeling.own_code import any_is_own, runs_own_code
from optimum_gaudi_ext.modeling.replacement import Replacement
from optimum_gaudi_ext.modeling.standing import runs
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.runtime.attributes import swapped

# Of fp32 logits. Chunks cost one more product with the head, which smaller logits don't repay.
LEAST_BYTES = 256 * 2**20
# Where the head trains, they also cost a tensor like its weight, in which its gradient is summed.
LEAST_TOKENS_BY_WIDTH = 1
_MOST_BYTES_IN_A_CHUNK = 512 * 2**20
_LEAST_CHUNKS = 12  # The stock loss holds about three times its logits.
NAME = "chunked_loss"
_MARK = "_gaudi_chunks_its_loss"


class Logits:
    def __init__(self, head: Any, hidden: Any, width: int, dtype: Any, steps: Any = ()) -> None:
        self.head, self.hidden, self.product_dtype = head, hidden, dtype
        self._width, self._steps = width, steps
        self.whole: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self._width))

    @property
    def dtype(self) -> Any:
        widened = any(function is _in_fp32 for function, _ in self._steps)
        return torch.float32 if widened else self.product_dtype

    @property
    def device(self) -> Any:
        return self.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def finished(self, logits: Any) -> Any:
        """What the model has made of these results of its head."""
        for function, given in self._steps:
            logits = function(logits, *given)
        return logits

    def tensor(self) -> torch.Tensor:
        if self.whole is None:
            runs(NAME, "the model's forward pass reads the logits")
            self.whole = self.finished(self.head(self.hidden))
        return self.whole

    def _then(self, function: Callable[..., Any], *given: Any) -> Any:
        """For a function of each logit by itself."""
        if self.whole is not None or not all(isinstance(x, (int, float)) for x in given):
            return function(self.tensor(), *_computed(given))
        steps = (*self._steps, (function, given))
        return Logits(self.head, self.hidden, self._width, self.product_dtype, steps)

    def __mul__(self, factor: Any) -> Any:
        return self._then(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._then(operator.truediv, divisor)

    def float(self) -> Any:
        return self._then(_in_fp32)

    def __add__(self, other: Any) -> Any:
        return self._then(operator.add, other)

    def tanh(self) -> Any:
        return self._then(torch.tanh)

    def contiguous(self) -> Any:
        return self if self.whole is None else self.whole.contiguous()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function is torch.tanh and not named:
            return given[0]._then(torch.tanh)
        return function(*_computed(given), **_computed(named or {}))


def _tanh(input: Any) -> Any:
    """Torch's does just this, but dynamo would not look inside, and a promise is no tensor."""
    return input.tanh()


def _in_fp32(logits: torch.Tensor) -> torch.Tensor:
    return logits.float()


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *given: getattr(self.tensor(), name)(*_computed(given))


# Python looks for operators on the class, and not through `__getattr__`.
for _name in """
    abs bool eq float floordiv ge getitem gt iter le len lt matmul mod ne neg pos pow radd
    rfloordiv rmatmul rmod rpow rsub rtruediv setitem sub
""".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def _computed(values: Any) -> Any:
    return _pytree.tree_map_only(Logits, Logits.tensor, values)


class _Head:
    """Stands where the model looks for its head."""

    def __init__(self, head: Any, may_be_read: bool) -> None:
        self._head, self._vocabulary, self._may_be_read = head, head.out_features, may_be_read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: torch.Tensor) -> Any:
        head, vocabulary = self._head, self._vocabulary
        # As a result of a graph, even small logits are cast, and get a gradient of zeros.
        spares = torch.compiler.is_compiling() and torch.is_grad_enabled() and not self._may_be_read
        if hidden.device.type == "hpu" and (spares or _repays_chunks(head, hidden, vocabulary)):
            return Logits(head, hidden, vocabulary, product_dtype(hidden))
        return head(hidden)


def _repays_chunks(head: Any, hidden: torch.Tensor, vocabulary: int) -> bool:
    width = hidden.shape[-1]
    tokens, trains = hidden.numel() // width, torch.is_grad_enabled() and head.weight.requires_grad
    too_few = trains and tokens < LEAST_TOKENS_BY_WIDTH * width
    return not (4 * tokens * vocabulary < LEAST_BYTES or too_few)


def _head_forward(self: Any, hidden: torch.Tensor, instead: Any = None) -> Any:
    return self.own_forward(hidden) if instead is None else instead(hidden)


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
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    is_promise = isinstance(logits, Logits) and logits.whole is None
    if is_promise and not _repays_chunks(logits.head, logits.hidden, logits.shape[-1]):
        logits, is_promise = logits.finished(logits.head(logits.hidden)), False
    if not is_promise:
        given = (labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(_computed(logits), *given)
    targets, project = shift_labels.flatten(), logits.head.own_forward
    runs(NAME, None)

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
        count = max(_LEAST_CHUNKS, -(-4 * math.prod(logits.shape) // _MOST_BYTES_IN_A_CHUNK))
        chunks = zip(hidden.flatten(0, -2).chunk(count), targets.chunk(count), strict=True)
        sums = [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(sums).sum()

    # As one call of the head, around which ZeRO-3 and FSDP gather its weight.
    total = logits.head(logits.hidden, instead=of_all)
    if num_items_in_batch is None:
        return total / (targets != ignore_index).sum()
    return total / torch.as_tensor(num_items_in_batch, device=total.device)


def obstacle(model: Any, may_be_read: bool = False) -> str | None:
    """What has come in the way since the replacement was applied."""
    inner = stock_model(model)
    if inner is None:
        return "a module of your own is around the model"
    if _MARK not in vars(inner):
        return "the language model is a part of another"
    if inner.loss_function is not ForCausalLMLoss:
        return "the model has a loss function of your own"
    head = getattr(inner.lm_head, "_orig_mod", inner.lm_head)
    if not hasattr(head, "out_features"):
        return "the head is no linear layer"
    if may_be_read and (type(head) is not Linear or runs_own_code(head)):
        return "the head is more than a linear layer"  # It could not be run later as it was.
    # A hook might keep the logits, or hand them to code that takes nothing but a tensor.
    modules = (model, inner, *inner.lm_head.modules())
    hooks = (hook for module in modules for hook in module._forward_hooks.values())
    return "a forward hook may read the logits" if any_is_own(hooks) else None


@contextmanager
def logits_unneeded(
    model: Any, wrapped: Any, cuts_graphs: bool, may_be_read: bool = False
) -> Iterator[None]:
    """Around a call of `wrapped`, of which only the loss is used, or is known to be."""
    is_applied = hasattr(stock_model(model), _MARK)
    if not is_applied or ((why := obstacle(model, may_be_read)) and not runs(NAME, why)):
        yield
        return
    inner = outermost_stock_model(wrapped)  # Regional compilation runs a copy.
    head = inner.lm_head
    vars(inner)["lm_head"] = _Head(head, may_be_read)
    vars(head)["own_forward"] = head.forward
    try:
        with (
            swapped(inner, "_loss_function", functools.partial(_loss, cuts_graphs)),
            swapped(torch.nn.functional, "tanh", _tanh),
            swapped(head, "forward", MethodType(_head_forward, head)),
        ):
            yield
    finally:
        del vars(inner)["lm_head"], vars(head)["own_forward"]


def is_applied_within(model: torch.nn.Module) -> bool:
    return any(_MARK in vars(inner) for inner in stock_models(model))


def _matches(model: Any) -> bool:
    """A subclass may do anything with the logits."""
    return (
        getattr(model, "lm_head", None) is not None
        and is_stock_class(model)
        and hasattr(model.lm_head, "out_features")
        and model.loss_function is ForCausalLMLoss
    )


def _apply(model: Any) -> None:
    vars(model)[_MARK] = True


def _undo(model: Any) -> None:
    vars(model).pop(_MARK, None)


CHUNKED_LOSS = Replacement(NAME, _matches, _apply, _undo, is_kernel=False, scope="for large logits")
