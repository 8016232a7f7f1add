"""Which labels of a batch count towards a model's loss, and batches that have none."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from optimum_gaudi_ext.modeling.host_copies import on_the_host
from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL


def predicted_labels(batch: Any, shifts: bool, anywhere: bool = False) -> torch.Tensor | None:
    """The labels that a loss is taken over, if the batch has a tensor of them.

    With `anywhere`, they may be the host's copy.
    """
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor):
        return None
    shifted: torch.Tensor | None = batch.get("shift_labels")
    if shifted is not None:
        return on_the_host(shifted) if anywhere else shifted
    labels = on_the_host(labels) if anywhere else labels
    are_tokens = labels.dim() > 1 and labels.shape[-1] > 1 and not labels.is_floating_point()
    return labels[..., 1:] if shifts and are_tokens else labels


def for_counting(batch: Any, shifts: bool) -> Any:
    """Stock tells by the name of a model's class whether a row's first label counts."""
    labels = predicted_labels(batch, shifts, anywhere=True)
    return batch if labels is None else {**batch, "labels": labels, "shift_labels": labels}


def has_labels(batch: Any, shifts: bool) -> torch.Tensor | bool | None:
    """None if it has none of the kind that can be ignored. A tensor if only the card has them."""
    labels = predicted_labels(batch, shifts, anywhere=True)
    if labels is None or labels.is_floating_point():
        return None
    found = (labels != IGNORED_LABEL).any()
    return bool(found) if found.is_cpu else found


def zero_if_unlabelled(loss: torch.Tensor, batch: Any, shifts: bool) -> torch.Tensor:
    """The mean of no labels is NaN, though its gradient is zero."""
    if (labelled := has_labels(batch, shifts)) is None:
        return loss
    if isinstance(labelled, bool):
        return loss if labelled else loss.nan_to_num()
    return torch.where(labelled.to(loss.device), loss, loss.nan_to_num())


class EvaluationLosses:
    """One batch with no labels would make the whole evaluation's loss NaN."""

    def __init__(self) -> None:
        self._batches: list[tuple[Any, torch.Tensor | bool, int]] = []

    def note(self, loss: Any, batch: Any, shifts: bool) -> None:
        if loss is not None and (labelled := has_labels(batch, shifts)) is not None:
            self._batches.append((loss, labelled, len(batch["labels"])))

    def mend(self, metrics: dict[str, float] | None, name: str) -> None:
        """It reads from the device only after a NaN."""
        if metrics and math.isnan(metrics.get(name, 0)):
            kept = [(float(loss), rows) for loss, labelled, rows in self._batches if labelled]
            if total := sum(rows for _, rows in kept):
                metrics[name] = sum(loss * rows for loss, rows in kept) / total
