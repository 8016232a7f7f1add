"""Compares a checkpoint's setup with that of the run that goes on from it."""

from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from optimum_gaudi_ext.checkpoints import stock_layout
from optimum_gaudi_ext.checkpoints.record import Setup

_FACTS = {
    "world_size": "the world size",
    "records": "the number of records",
    "device": "the device",
    "precision": "the precision",
}
OF_A_STEP = ("per_device_train_batch_size", "gradient_accumulation_steps", "context_parallel_size")
_OF_BATCHES = {
    *OF_A_STEP,
    *("world_size", "records", "dataloader_drop_last", "train_sampling_strategy"),
}
# The optimizer's and the scheduler's saved state overrules these.
_OVERRULED = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2")
_WHERE_THE_FLAG_IS_MISSING = {"sync_ref_model": False, "dataloader_in_order": True}


def describe(args: Any, records: Any, precision: str) -> Setup:
    names = (one.name for one in fields(Setup) if one.name not in _FACTS)
    flags: Any = {name: getattr(args, name, _WHERE_THE_FLAG_IS_MISSING.get(name)) for name in names}
    count = len(records) if has_length(records) else None
    return Setup(args.world_size, count, args.device.type, str(precision), **flags)


def guess(checkpoint: Path, batch_size: int | None, now: Setup) -> Setup:
    """Of a checkpoint of the stock Trainer. What it doesn't tell is taken to be as it is now."""
    return replace(
        now,
        world_size=stock_layout.world_size(checkpoint) or now.world_size,
        per_device_train_batch_size=batch_size or now.per_device_train_batch_size,
        context_parallel_size=1,
    )


def batch_changes(saved: Setup, now: Setup) -> list[str]:
    return _differences(_changed(saved, now) & _OF_BATCHES, saved, now)


def _changed(saved: Setup, now: Setup) -> set[str]:
    return {name for name, was in vars(saved).items() if was != getattr(now, name)}


def _differences(names: Collection[str], saved: Setup, now: Setup) -> list[str]:
    return [
        f"{_FACTS.get(name, f'--{name}')} was {getattr(saved, name)} and is {getattr(now, name)}"
        for name in sorted(names)
    ]


def compare(checkpoint: Path, saved: Setup, now: Setup) -> list[str]:
    """Returns what to tell the user."""
    changed = _changed(saved, now)
    overruled = [name for name in _OVERRULED if name in changed]
    causes = _differences(
        changed - {*overruled, "ignore_data_skip", "dataloader_in_order"}, saved, now
    )
    if not stock_layout.has_training_state(checkpoint):
        causes.append("it holds no optimizer, as with --save_only_model")
        overruled = []
    if now.sync_ref_model:
        causes.append("--sync_ref_model moves a reference model that no checkpoint holds")
    if now.ignore_data_skip:
        causes.append("--ignore_data_skip starts the epoch anew")
    if now.dataloader_num_workers and not now.dataloader_in_order:
        causes.append("--dataloader_in_order False leaves the order of batches to chance")
    notices = [
        f"--{name} {getattr(now, name)} has no effect: {checkpoint} goes on with its "
        f"{getattr(saved, name)}. To change it, load the checkpoint as a model and start a new run."
        for name in overruled
    ]
    if causes:
        notices.append(f"The resume from {checkpoint} is not exact: {'; '.join(causes)}.")
    return notices
