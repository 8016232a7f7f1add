"""Gives a model the packed batches of any collator in a form in which it keeps records apart."""

from collections.abc import Callable
from typing import Any

from optimum_gaudi_ext.modeling import packing
from optimum_gaudi_ext.modeling.introspection import shifts_labels


class PackedBatches:
    """For one model, which is tried once."""

    def __init__(self, report: Callable[[list[str]], None]) -> None:
        self._report, self._is_tried = report, False
        self._obstacle: str | None = None

    def ready(self, batch: Any, model: Any, wrapped: Any, has_router_loss: bool) -> Any:
        if not (packing.may_be_packed(batch) and shifts_labels(model)):
            return batch
        if not self._is_tried:
            self._obstacle, self._is_tried = packing.obstacle_to_own_mask(model, wrapped), True
        if not self._obstacle:
            return packing.for_own_mask(model, batch, has_router_loss)
        if (apart := packing.unpacked(batch)) is None:
            return batch
        notice = (
            f"Packed batches are taken apart at each step, as {self._obstacle}. That is right but "
            "slow: use a collator that pads, with a row for each record."
        )
        self._report([notice])
        return apart
