"""Counts labels on the host, where they came from, and so with no operator on the card."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import data_loader
from torch.utils.weak import WeakTensorKeyDictionary

from optimum_gaudi_ext.runtime.attributes import swapped

_originals: Any = WeakTensorKeyDictionary()  # Labels on the card -> their version, and the host's.


@contextmanager
def originals_kept() -> Iterator[None]:
    """Around fetching batches. Accelerate's loaders move each, and have no hook before that."""
    move = vars(data_loader)["send_to_device"]

    def noting(batch: Any, *positional: Any, **keywords: Any) -> Any:
        before = dict(batch) if isinstance(batch, Mapping) else {}  # Some move in place.
        moved = move(batch, *positional, **keywords)
        for name in before.keys() & {"labels", "shift_labels"}:
            if torch.is_tensor(labels := moved[name]) and labels is not before[name]:
                _originals[labels] = (labels._version, before[name])
        return moved

    with swapped(data_loader, "send_to_device", noting):
        yield


def on_the_host(labels: torch.Tensor) -> torch.Tensor:
    """`labels` themselves, unless a loader moved them and nothing has written to them since."""
    if labels.is_cpu:
        return labels
    version, original = _originals.get(labels, (None, labels))
    return labels if version is None or version != labels._version else original
