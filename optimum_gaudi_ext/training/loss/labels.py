"""Which labels of a batch count towards a model's loss."""

from collections.abc import Mapping
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL, predicted_labels


def without_first_labels(batch: Any) -> Any:
    """For a count. Nothing predicts a row's first token, yet stock counts it for GPT-2's kin."""
    if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("labels")):
        return batch
    return {**batch, "labels": predicted_labels(batch, shifts=True)}


def zero_if_unlabelled(loss: torch.Tensor, batch: Any, shifts: bool) -> torch.Tensor:
    """The mean of no labels is NaN, though its gradient is zero."""
    labels = predicted_labels(batch, shifts)
    if labels is None or labels.is_floating_point():
        return loss
    has_labels = (labels != IGNORED_LABEL).any().to(loss.device)
    return torch.where(has_labels, loss, loss.nan_to_num())
