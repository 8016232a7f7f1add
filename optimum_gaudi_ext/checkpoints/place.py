"""Finds a checkpoint's place in the data again, when the rows now fall into other batches."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from optimum_gaudi_ext.checkpoints import settings
from optimum_gaudi_ext.planning.messages import GaudiError

_EPOCH_ERROR = 1e-9  # Of the fraction in trainer_state.json.


@dataclass(frozen=True)
class DataPosition:
    epoch: int
    batches: int  # That each rank has had of it.
    # The steps taken so far, less those that lead here with this run's batches.
    step_shift: int = 0
    grouped_by: int | None = None  # The size by which this epoch's rows were grouped by length.


@dataclass(frozen=True)
class Batching:
    """How the run that resumes cuts its rows."""

    settings: dict[str, Any]
    batch_rows: int  # In one batch of all ranks together.
    batches: int | None  # In an epoch. A stream doesn't say.
    sampler: Any
    one_reader: bool  # Whether all the rows of a stream pass through one rank.

    @property
    def accumulation(self) -> int:
        return int(self.settings["gradient_accumulation_steps"])

    def steps(self, batches: int) -> int:
        return math.ceil(batches / self.accumulation)


def of_record(
    checkpoint: Path, record: dict[str, Any], state: dict[str, Any], now: Batching
) -> DataPosition:
    saved, epoch, batches = record["setup"], record["epoch"], record["feed"]["batches"]
    batch_rows = record.get("batch_rows") or _batch_rows(saved, now)
    step, rows = state["global_step"], saved["number of rows"]
    ended = record["feed_ended"]
    if not settings.batches_differ(saved, now.settings) and batch_rows == now.batch_rows:
        shift = record.get("step_shift", 0)
        if ended and record["epoch_ended"]:
            return DataPosition(epoch + 1, 0, shift)
        if now.settings["ignore_data_skip"]:
            is_over = ended or batches == now.batches
            return DataPosition(epoch + is_over, 0, shift)
        return DataPosition(epoch, batches, shift, record.get("grouped_by"))

    if rows is not None:
        ended = ended or batches >= _length(rows, batch_rows, saved["dataloader_drop_last"])
    if ended and (record["epoch_ended"] or now.settings["ignore_data_skip"] or not now.batches):
        return _place(epoch + 1, 0, step, now)
    if ended and now.batches:  # The epoch's own evaluation is still to come.
        return _place(epoch, now.batches, step, now)
    if now.settings["ignore_data_skip"]:
        return _place(epoch, 0, step, now)
    accumulation = saved["gradient_accumulation_steps"]
    same_step = batch_rows * accumulation == now.batch_rows * now.accumulation
    if cause := _why_the_order_differs(record, now, same_step):
        raise _refusal(checkpoint, saved, now, cause)
    grouped_by = record.get("grouped_by") or saved["per_device_train_batch_size"] * accumulation
    batches = _batches_of(batches * batch_rows, checkpoint, saved, now)
    return _place(epoch, batches, step, now, grouped_by)


def of_state(
    checkpoint: Path, saved: dict[str, Any], state: dict[str, Any], now: Batching
) -> DataPosition | None:
    """For a checkpoint with no record. None if the parent, which goes by the step, is right."""
    step, (part, whole) = state["global_step"], math.modf(state.get("epoch") or 0)
    epoch, anew = int(whole), now.settings["ignore_data_skip"]
    if not step or not (part or epoch):
        return None
    if not now.batches:
        if part and not anew and settings.batches_differ(saved, now.settings):
            raise _refusal(checkpoint, saved, now, "it doesn't record how far it read the stream")
        # For a stream, the parent counts an epoch as max_steps.
        steps = 0 if anew else round(part * state["max_steps"])
        return DataPosition(epoch, steps * now.accumulation) if part else None
    epochs, steps = divmod(step, now.steps(now.batches))
    by_step = epochs + steps * now.accumulation / now.batches
    if abs(by_step - state["epoch"]) < _EPOCH_ERROR:
        return None
    if anew or not part:
        return _place(epoch, 0, step, now)
    rows, batch_rows = now.settings["number of rows"], _batch_rows(saved, now)
    batches = part * _length(rows or 0, batch_rows, now.settings["dataloader_drop_last"])
    if not rows or abs(batches - round(batches)) > _EPOCH_ERROR * rows:
        raise _refusal(checkpoint, saved, now, "its epoch had other rows or batches than this one")
    if type(now.sampler) not in (SeedableRandomSampler, SequentialSampler):
        raise _refusal(checkpoint, saved, now, "it doesn't record the order of its rows")
    return _place(
        epoch, _batches_of(round(batches) * batch_rows, checkpoint, saved, now), step, now
    )


def _why_the_order_differs(record: dict[str, Any], now: Batching, same_step: bool) -> str | None:
    saved = record["setup"]
    changed = {name for name in saved if saved[name] != now.settings.get(name)}
    if "number of rows" in changed:
        return "which of these rows it had is not known"
    if now.sampler is None:
        workers = max(saved["dataloader_num_workers"], now.settings["dataloader_num_workers"])
        own_readers = not (now.one_reader and record.get("one_reader", True))
        differs = workers > 1 or record["feed"].get("stream_drew")
        differs = differs or (own_readers and "world size" in changed)
    elif type(now.sampler) in (SeedableRandomSampler, SequentialSampler, LengthGroupedSampler):
        differs = "train_sampling_strategy" in changed
    elif type(now.sampler) is RandomSampler:  # Accelerate seeds it in another way for one process.
        alone = 1 in (saved["world size"], now.settings["world size"]) and "world size" in changed
        differs = alone or "train_sampling_strategy" in changed
    else:
        differs = not same_step or "train_sampling_strategy" in changed
    return "its rows would now come in another order" if differs else None


def _batches_of(rows: int, checkpoint: Path, saved: dict[str, Any], now: Batching) -> int:
    step_rows = now.batch_rows * now.accumulation
    if rows % step_rows:
        cause = f"its {rows:,} rows are no whole number of steps of {step_rows:,} rows"
        way_out = f" Or choose a batch size and accumulation whose steps divide {rows:,} rows."
        raise _refusal(checkpoint, saved, now, cause, way_out)
    return min(rows // now.batch_rows, now.batches or rows)


def _place(
    epoch: int, batches: int, step: int, now: Batching, grouped_by: int | None = None
) -> DataPosition:
    if not now.batches:  # One pass over a stream may take at most max_steps, plus this.
        return DataPosition(epoch, batches, min(step - now.steps(batches), 0))
    shift = step - epoch * now.steps(now.batches) - now.steps(batches)
    return DataPosition(epoch, batches, shift, grouped_by)


def _batch_rows(saved: dict[str, Any], now: Batching) -> int:
    """Of a run that didn't record them. What else decides them is taken to be as it is now."""
    then = {**now.settings, "context_parallel_size": 1, **saved}
    ratio = _nominal_rows(then) / _nominal_rows(now.settings)
    return max(round(now.batch_rows * ratio), 1)


def _nominal_rows(of: dict[str, Any]) -> float:
    return float(of["per_device_train_batch_size"] * of["world size"] / of["context_parallel_size"])


def _length(rows: int, batch_rows: int, drop_last: bool) -> int:
    return rows // batch_rows if drop_last else math.ceil(rows / batch_rows)


def _refusal(
    checkpoint: Path, saved: dict[str, Any], now: Batching, cause: str, way_out: str = ""
) -> GaudiError:
    changes = "; ".join(settings.batch_changes(saved, now.settings))
    return GaudiError(
        f"{checkpoint} was saved within an epoch, and going on would skip or repeat rows: {cause}"
        f"{changes and f' ({changes})'}. Resume as it was trained, or from a checkpoint at "
        f"the end of an epoch, or pass --ignore_data_skip to start this epoch anew.{way_out}"
    )
