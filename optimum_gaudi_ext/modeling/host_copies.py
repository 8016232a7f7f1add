"""The host's copies of a batch's tensors, at which a look costs the card nothing."""

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL

_originals: Any = WeakTensorKeyDictionary()  # One on the card -> its version, and the host's.


def note_move(original: torch.Tensor, moved: torch.Tensor) -> None:
    _originals[moved] = (moved._version, original)


def on_the_host(values: torch.Tensor) -> torch.Tensor:
    """`values` themselves, unless a loader moved them and nothing has written to them since."""
    if values.is_cpu:
        return values
    version, original = _originals.get(values, (None, values))
    return values if version is None or version != values._version else original


def surely_labelled(labels: Any) -> bool:
    """Whether the host sees a label that is no row's first, and so counts in any model."""
    if not torch.is_tensor(labels) or labels.dim() < 2:
        return False
    labels = on_the_host(labels)
    return labels.is_cpu and bool((labels[..., 1:] != IGNORED_LABEL).any())
