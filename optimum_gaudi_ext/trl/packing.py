"""Undoes SFT's packing for a model that would carry one record over into the next."""

import itertools
from collections.abc import Sized
from typing import Any

from optimum_gaudi_ext.modeling.packing import obstacle_to_own_mask
from optimum_gaudi_ext.planning.messages import report

_LENGTHS = "seq_lengths"  # The column in which TRL notes a row's records.
_BUCKETS = 4


def unpack_if_wrong(trainer: Any) -> None:
    """Once TRL has made its rows. A step then holds about as many records as it would have."""
    args, rows = trainer.args, trainer.train_dataset
    packs = (args.packing or args.eval_packing) and args.packing_strategy != "wrapped"
    if not (packs or trainer.padding_free):
        return
    sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if not (obstacle := obstacle_to_own_mask(trainer.model, None if sharded else trainer.model)):
        return
    records, steps = _apart(rows), args.gradient_accumulation_steps
    if isinstance(rows, Sized) and not trainer.is_deepspeed_enabled:  # That has fixed its batch.
        steps = round(steps * len(records) / len(rows))
    notice = (
        f"Records are not packed, as {obstacle}. Each has a row of its own, with "
        f"--gradient_accumulation_steps {steps}. Set that, and turn packing and padding_free off."
    )
    report([notice], args.gaudi_strict)
    trainer.train_dataset, trainer.eval_dataset = records, _apart(trainer.eval_dataset)
    trainer.padding_free = trainer.data_collator.padding_free = args.padding_free = False
    args.gradient_accumulation_steps = steps
    if packs:
        args.packing = args.eval_packing = False
    if args.device.type == "hpu":
        args.shape_buckets = args.shape_buckets or _BUCKETS


def _apart(rows: Any) -> Any:
    if isinstance(rows, dict):
        return {name: _apart(part) for name, part in rows.items()}
    first: dict[str, Any] = next(iter(() if rows is None else rows), {})
    if _LENGTHS not in first:
        return rows
    return rows.map(_records, batched=True, remove_columns=list(first))


def _records(rows: Any) -> dict[str, list[list[int]]]:
    ends = [[0, *itertools.accumulate(lengths)] for lengths in rows[_LENGTHS]]
    return {
        name: [
            row[start:end]
            for row, places in zip(rows[name], ends, strict=True)
            for start, end in itertools.pairwise(places)
        ]
        for name in ("input_ids", "labels")
        if name in rows
    }
