"""Gives a model the packed batches of any collator in a form in which it keeps records apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from optimum_gaudi_ext.modeling import packing
from optimum_gaudi_ext.modeling.introspection import (
    has_stock_forward,
    outermost_stock_model,
    shifts_labels,
)


class PackedBatches:
    """For one model, which is tried once."""

    def __init__(self, report: Callable[[list[str]], None], is_sharded: bool) -> None:
        self._report, self._is_sharded, self._is_tried = report, is_sharded, False
        self._obstacle: str | None = None

    @contextmanager
    def kept_apart(
        self, batch: Any, model: Any, wrapped: Any, has_router_loss: bool
    ) -> Iterator[Any]:
        """Around a step. Yields the batch to use."""
        if not (packing.may_be_packed(batch) and shifts_labels(outermost_stock_model(model))):
            yield batch
        elif self._has_obstacle(model, wrapped):
            yield self._unpacked(batch, has_stock_forward(model))
        else:
            with packing.own_mask(model, wrapped, batch if has_router_loss else None):
                yield batch

    def _has_obstacle(self, model: Any, wrapped: Any) -> bool:
        if not self._is_tried:
            inner = outermost_stock_model(model)
            # A `forward` of the user's own need not take a test batch.
            runner = wrapped if has_stock_forward(model) else None if self._is_sharded else inner
            self._obstacle, self._is_tried = packing.obstacle_to_own_mask(inner, runner), True
        return bool(self._obstacle)

    def _unpacked(self, batch: Any, with_mask: bool) -> Any:
        if (apart := packing.unpacked(batch, with_mask)) is None:
            return batch
        notice = (
            f"Packed batches are taken apart at each step, as {self._obstacle}. That is right but "
            "slow: use a collator that pads, with a row for each record."
        )
        self._report([notice])
        return apart
