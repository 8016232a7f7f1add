"""Gives callbacks the state that Transformers saves for them, but by default never reads."""

import collections
import contextlib
import copy
from typing import Any

from transformers.trainer_callback import (
    EarlyStoppingCallback,
    ExportableState,
    TrainerControl,
    TrainerState,
)


def restore(callbacks: list[Any], state: TrainerState) -> None:
    """Their attributes only. Their arguments stay as the user gave them this time."""
    by_name = collections.defaultdict(list)
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            by_name[type(callback).__name__].append(callback)
    states: Any = state.stateful_callbacks
    for name, alike in by_name.items():
        # Without an entry, the parent's next save fails on a callback that is new.
        saved = states.setdefault(name, [] if len(alike) > 1 else {})
        # For several of one class, each save appends to a list.
        newest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, own in zip(alike, newest, strict=False):
            for attribute, value in own.get("attributes", {}).items():
                with contextlib.suppress(AttributeError):  # It is computed, and can't be set.
                    setattr(callback, attribute, copy.deepcopy(value))


def had_stopped_early(callbacks: list[Any], state: TrainerState) -> bool:
    states: Any = state.stateful_callbacks
    control = states.get(TrainerControl.__name__, {}).get("args", {})
    return bool(control.get("should_training_stop")) and any(
        callback.early_stopping_patience_counter >= callback.early_stopping_patience
        for callback in callbacks
        if isinstance(callback, EarlyStoppingCallback)
    )
