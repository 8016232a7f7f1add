"""What must be the same for a resume to be exact."""

from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from optimum_gaudi_ext.checkpoints import stock_layout

_BATCH_FLAGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "context_parallel_size"),
    *("dataloader_drop_last", "train_sampling_strategy"),
)
_OTHER_FLAGS = ("seed", "data_seed", "max_grad_norm", "shape_buckets", "dataloader_num_workers")
# The optimizer's and the scheduler's saved state overrules these.
_OVERRULED_FLAGS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2")
_FACTS = ("world size", "number of rows", "device", "precision")
_BATCHES = {"world size", "number of rows", *_BATCH_FLAGS}


def describe(args: Any, rows: Any, precision: str) -> dict[str, Any]:
    return {
        "world size": args.world_size,
        "number of rows": len(rows) if has_length(rows) else None,
        "device": args.device.type,
        "precision": str(precision),
        "sync_ref_model": getattr(args, "sync_ref_model", False),
        "ignore_data_skip": args.ignore_data_skip,
        "dataloader_in_order": getattr(args, "dataloader_in_order", True),
        **{name: getattr(args, name) for name in (*_BATCH_FLAGS, *_OTHER_FLAGS, *_OVERRULED_FLAGS)},
    }


def guess(checkpoint: Path, state: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint without our record tells of its run."""
    known = {
        "world size": len(list(checkpoint.glob("rng_state*.pth"))),
        "per_device_train_batch_size": state.get("train_batch_size"),
    }
    return {name: value for name, value in known.items() if value}


def batches_differ(saved: dict[str, Any], now: dict[str, Any]) -> bool:
    return bool(batch_changes(saved, now))


def batch_changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return _differences(_changed(saved, now) & _BATCHES, saved, now)


def _changed(saved: dict[str, Any], now: dict[str, Any]) -> set[str]:
    return {name for name in saved.keys() & now.keys() if saved[name] != now[name]}


def _differences(names: set[str], saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{'the ' if name in _FACTS else '--'}{name} was {saved[name]} and is {now[name]}"
        for name in sorted(names)
    ]


def compare(checkpoint: Path, saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Returns what to tell the user."""
    changed = _changed(saved, now)
    overruled = [name for name in _OVERRULED_FLAGS if name in changed]
    causes = _differences(
        changed - {*overruled, "ignore_data_skip", "dataloader_in_order"}, saved, now
    )
    if not stock_layout.has_training_state(checkpoint):
        causes.append("it holds no optimizer, as with --save_only_model")
        overruled = []
    if now["sync_ref_model"]:
        causes.append("--sync_ref_model moves a reference model that no checkpoint holds")
    if now["ignore_data_skip"]:
        causes.append("--ignore_data_skip starts the epoch anew")
    if now["dataloader_num_workers"] and not now["dataloader_in_order"]:
        causes.append("--dataloader_in_order False leaves the order of batches to chance")
    notices = [
        f"--{name} {now[name]} has no effect: {checkpoint} goes on with its {saved[name]}. To "
        "change it, load the checkpoint as a model and start a new run."
        for name in overruled
    ]
    if causes:
        notices.append(f"The resume from {checkpoint} is not exact: {'; '.join(causes)}.")
    return notices
