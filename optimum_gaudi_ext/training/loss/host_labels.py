"""Finds labels and masks on the host, where they came from, to look at them for free."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import data_loader

from optimum_gaudi_ext.modeling.host_copies import note_move
from optimum_gaudi_ext.runtime.attributes import swapped


@contextmanager
def originals_kept() -> Iterator[None]:
    """Around fetching batches. Accelerate's loaders move each, and have no hook before that."""
    move: Any = vars(data_loader).get("send_to_device")

    def noting(batch: Any, *positional: Any, **keywords: Any) -> Any:
        before = dict(batch) if isinstance(batch, Mapping) else {}  # Some move in place.
        moved = move(batch, *positional, **keywords)
        for name in before.keys() & {"labels", "shift_labels", "attention_mask"}:
            if torch.is_tensor(labels := moved[name]) and labels is not before[name]:
                note_move(before[name], labels)
        return moved

    with swapped(data_loader, "send_to_device", noting):
        yield
