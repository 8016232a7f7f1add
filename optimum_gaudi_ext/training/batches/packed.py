"""Gives a model the packed batches of any collator in a form in which it keeps records apart."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from optimum_gaudi_ext.modeling import packing
from optimum_gaudi_ext.modeling.introspection import (
    has_stock_forward,
    outermost_stock_model,
    shifts_labels,
)
from optimum_gaudi_ext.training.loss_facts import Loss


class PackedBatches:
    def __init__(self, report: Callable[[list[str]], None], is_sharded: bool) -> None:
        self._report, self._is_sharded = report, is_sharded

    def kept_apart(self, batch: Any, loss: Loss) -> AbstractContextManager[Any]:
        """Around a step. Yields the batch to use."""
        # Each way to split rows has its own way to part records.
        is_ours = not loss.is_split and packing.may_be_packed(batch)
        return self._kept_apart(batch, loss) if is_ours else nullcontext(batch)

    @contextmanager
    def _kept_apart(self, batch: Any, loss: Loss) -> Iterator[Any]:
        model, wrapped, inner = loss.model, loss.wrapped, outermost_stock_model(loss.model)
        if not shifts_labels(inner):
            packing.check_encoder(inner, batch)
            yield batch
            return
        is_stock = has_stock_forward(model)  # One of the user's own need not take a test batch.
        runner = wrapped if is_stock else None if self._is_sharded else inner
        if obstacle := packing.obstacle_to_own_mask(inner, runner, batch["input_ids"].shape[-1]):
            yield self._unpacked(batch, is_stock, obstacle)
        else:
            with packing.own_mask(model, wrapped, batch if loss.has_router else None):
                yield batch

    def _unpacked(self, batch: Any, with_mask: bool, obstacle: str) -> Any:
        if (apart := packing.unpacked(batch, with_mask)) is None:
            return batch
        notice = (
            f"Packed batches are taken apart at each step, as {obstacle}. That is right but slow: "
            "use a collator that pads, with a row for each record."
        )
        self._report([notice])
        return apart
