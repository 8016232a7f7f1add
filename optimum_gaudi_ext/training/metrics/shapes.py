"""Notices batch shapes that keep a Gaudi compiling."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from optimum_gaudi_ext.planning.messages import report


class ShapeWatch:
    """Says once that a run keeps meeting new shapes. Each costs a compilation."""

    USUAL_SHAPES = 8

    def __init__(self, args: Any, fills_batches: bool) -> None:
        self._buckets, self._strict = args.shape_buckets, args.gaudi_strict
        # An encoder-decoder has two lengths.
        self._allowed = self.USUAL_SHAPES + 2 * self._buckets**2
        self._seen: set[tuple[torch.Size, ...]] | None = set()
        self._full_rows: int | None = None if fills_batches else 0

    def see(self, batch: Mapping[str, Any]) -> None:
        if self._seen is None:
            return
        shapes = tuple(value.shape for value in batch.values() if torch.is_tensor(value))
        self._seen.add(shapes)
        self._see_rows(min((shape[0] for shape in shapes if shape), default=0))
        if len(self._seen) > self._allowed:
            cure = "Pass --shape_buckets 4 to pad batches to a few lengths."
            if self._buckets or "input_ids" not in batch or "start_positions" in batch:
                cure = "Pad them to a few shapes in the collator: --shape_buckets can't."
            count, self._seen = len(self._seen), None
            notice = f"Training has met {count} batch shapes, and a Gaudi compiles for each. {cure}"
            report([notice], self._strict)

    def _see_rows(self, rows: int) -> None:
        if self._full_rows is None:
            return
        if rows >= self._full_rows:
            self._full_rows = rows
            return
        # No GaudiWarning: nothing that was asked for is missing, and --gaudi_strict must not stop.
        logging.getLogger(__name__).warning(
            f"A batch has {rows} rows, not {self._full_rows}, and a Gaudi compiles once more for "
            "it. If it is an epoch's last, --dataloader_drop_last leaves it out."
        )
        self._full_rows = None
