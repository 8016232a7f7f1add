"""Counts the operations in a pass of any model, by running its skeleton under torch's formulas."""

import inspect
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import masking_utils

from optimum_gaudi_ext.modeling.introspection import stock_model
from optimum_gaudi_ext.modeling.skeleton import on_meta, skeleton_of
from optimum_gaudi_ext.runtime.attributes import swapped

Shapes = tuple[tuple[str, torch.Size, torch.dtype], ...]  # Of a batch's tensors, by their names.


class Pass(NamedTuple):
    """A run of a model over a whole micro-batch."""

    model: Any
    trains: bool = True  # Whether a backward pass follows.
    uses_adapter: bool = True


class FlopCount:
    def __init__(self, passes: Sequence[Pass]) -> None:
        """It notes the models as they are now, so make it before an engine shards them."""
        self._passes = [one._replace(model=skeleton_of(one.model)) for one in passes]

    def __call__(self, shapes: Shapes) -> int:
        # Transformers would look at the values of masks.
        with swapped(masking_utils, "is_tracing", lambda *_: True), _Counter() as counter:
            for one in self._passes:
                _run(one, shapes)
        return int(counter.flops)


def _run(one: Pass, shapes: Shapes) -> None:
    model = one.model
    known = inspect.signature((stock_model(model) or model).forward).parameters
    batch = {name: on_meta(shape, dtype) for name, shape, dtype in shapes if name in known}
    with (
        nullcontext() if one.uses_adapter else model.disable_adapter(),
        torch.set_grad_enabled(one.trains),
    ):
        output = model(**batch)
        if one.trains:
            result = (
                output[0] if isinstance(output, dict | tuple) else output
            )  # A loss comes first.
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            torch.autograd.grad(result.sum(), trained, allow_unused=True)


class _Counter(TorchDispatchMode):
    """Torch works most shapes out in slow Python, so like layers reuse the first one's results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0
        self._results: dict[Hashable, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = (func, *kwargs, *map(_described, _pytree.tree_leaves((args, kwargs))))
        if layout := self._results.get(key):
            result = torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        elif torch.is_tensor(result := func(*args, **kwargs)) and result.is_meta:
            self._results[key] = (result.shape, result.stride(), result.dtype)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


def _described(value: Any) -> tuple[Any, ...]:
    if torch.is_tensor(value):
        return value.shape, value.stride(), value.dtype, value.device
    return type(value), value
