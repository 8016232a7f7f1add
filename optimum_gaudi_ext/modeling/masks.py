"""Masks that are built without a look at their values, which would be a host read."""

from typing import Any

from transformers import masking_utils
from transformers.modeling_utils import PreTrainedModel
from transformers.utils import import_utils

from optimum_gaudi_ext.modeling.replacement import Replacement


def _hides_its_values(tensor: Any = None) -> bool:
    """Transformers skips each such look for a traced tensor, and has no other switch for it."""
    return (tensor is not None and tensor.device.type == "hpu") or import_utils.is_tracing(tensor)


def _matches(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and hasattr(masking_utils, "is_tracing")


def _apply(_: Any) -> None:
    vars(masking_utils)["is_tracing"] = _hides_its_values


def _undo(model: Any) -> None:
    if _matches(model):
        vars(masking_utils)["is_tracing"] = import_utils.is_tracing


STATIC_MASKS = Replacement("static_masks", _matches, _apply, _undo, is_kernel=False)
