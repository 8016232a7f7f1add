"""Checks that padding leaves a model's results as they are. Some read their last position."""

from collections.abc import Mapping
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import dry_run
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.batches.collator import BucketCollator

CANDIDATES = 20


def check_padding(
    model: torch.nn.Module, buckets: BucketCollator, batches: list[Any], tolerance: float
) -> bool:
    """Returns whether any of the batches gave it the chance."""
    for plain in batches:
        if buckets.axes and "input_ids" in plain:
            padded = buckets.lengthened(plain)
            if padded["input_ids"].shape != plain["input_ids"].shape:
                _require_same_results(model, plain, padded, tolerance)
                return True
    return False


def _require_same_results(
    model: torch.nn.Module, plain: Mapping[str, Any], padded: Mapping[str, Any], tolerance: float
) -> None:
    device = next(model.parameters()).device

    def results(batch: Mapping[str, Any]) -> list[torch.Tensor]:
        moved = {key: v.to(device) if torch.is_tensor(v) else v for key, v in batch.items()}
        with dry_run(model):
            outputs = model(**moved)
        loss, logits = outputs.get("loss"), outputs.get("logits")
        per_row = logits is not None and logits.dim() == 2
        found = [loss, logits[: len(plain["input_ids"])] if per_row else None]
        return [values.float() for values in found if values is not None]

    errors = [
        (a - b).norm() / a.norm() for a, b in zip(results(plain), results(padded), strict=True)
    ]
    if errors and torch.stack(errors).max().item() > tolerance:
        raise GaudiError(
            f"--shape_buckets would change the results of {type(model).__name__}: in a check, more "
            "padding on the right gave it other outputs. Drop the flag, and pad to one length."
        )
