"""Whether a job has code of its own that could write into a checkpoint."""

from collections.abc import Iterable
from typing import Any

from transformers.trainer_callback import (
    DefaultFlowCallback,
    EarlyStoppingCallback,
    ProgressCallback,
    TrainerCallback,
)

_WRITE_NO_FILES = (DefaultFlowCallback, EarlyStoppingCallback, ProgressCallback)
_WITHIN_A_SAVE = {
    *("save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")
}


def listens(callbacks: Iterable[Any], event: str) -> bool:
    silent = getattr(TrainerCallback, event)
    return any(
        getattr(getattr(callback, event, None), "__func__", None) is not silent
        for callback in callbacks
        if type(callback) not in _WRITE_NO_FILES and not getattr(callback, "writes_no_files", False)
    )


def runs_within_a_save(outer: set[str], inner: set[str]) -> bool:
    return bool(_WITHIN_A_SAVE & (outer | inner)) or "_save_checkpoint" in inner
