"""Finds a checkpoint's place in the data, also when the records now fall into other batches."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_callback import TrainerState
from transformers.trainer_pt_utils import LengthGroupedSampler

from optimum_gaudi_ext.checkpoints.record import Position, ResumeRecord, Setup
from optimum_gaudi_ext.checkpoints.settings import batch_changes
from optimum_gaudi_ext.planning.messages import GaudiError

_EPOCH_ERROR = 1e-9  # Of the fraction in trainer_state.json.


@dataclass(frozen=True)
class Place:
    """Where a run goes on."""

    epoch: int
    batches: int  # That each rank has had of it.
    # The steps taken so far, less those that lead here with this run's batches.
    step_shift: int = 0
    grouped_by: int | None = None  # The size by which this epoch's records were grouped by length.


@dataclass(frozen=True)
class Batching:
    """How the run that resumes cuts its records into batches."""

    setup: Setup
    batch_rows: int  # In one batch of all ranks together.
    batches: int | None  # In an epoch. A stream doesn't say.
    sampler: Any
    one_reader: bool  # Whether all the records of a stream pass through one rank.

    @property
    def accumulation(self) -> int:
        return self.setup.gradient_accumulation_steps

    def steps(self, batches: int) -> int:
        return math.ceil(batches / self.accumulation)


def find(
    checkpoint: Path, record: ResumeRecord, state: TrainerState, now: Batching
) -> Place | None:
    """None if the Trainer, which goes by the step, is right."""
    try:
        if record.position:
            return _of_position(record, record.position, state.global_step, now)
        return _of_state(record.setup, state, now)
    except _WouldSkipOrRepeat as refusal:
        (cause, *way_out), changes = refusal.args, "; ".join(batch_changes(record.setup, now.setup))
        raise GaudiError(
            f"{checkpoint} was saved within an epoch, and going on would skip or repeat records: "
            f"{cause}{changes and f' ({changes})'}. Resume as it was trained, or from a checkpoint "
            "at the end of an epoch, or pass --ignore_data_skip to start this epoch anew."
            + "".join(way_out)
        ) from None


class _WouldSkipOrRepeat(Exception):
    pass


def _of_position(record: ResumeRecord, at: Position, step: int, now: Batching) -> Place:
    saved, epoch, batches, ended = record.setup, at.epoch, at.feed.batches, at.feed_ended
    batch_rows, anew = record.batch_rows or _batch_rows(saved, now), now.setup.ignore_data_skip
    if not batch_changes(saved, now.setup) and batch_rows == now.batch_rows:
        if ended and at.epoch_ended:
            return Place(epoch + 1, 0, at.step_shift)
        if anew:
            return Place(epoch + (ended or batches == now.batches), 0, at.step_shift)
        return Place(epoch, batches, at.step_shift, at.grouped_by)

    if saved.records is not None:
        ended = ended or batches >= _length(saved.records, batch_rows, saved.dataloader_drop_last)
    if ended and (at.epoch_ended or anew or not now.batches):
        return _place(epoch + 1, 0, step, now)
    if ended and now.batches:  # The epoch's own evaluation is still to come.
        return _place(epoch, now.batches, step, now)
    if anew:
        return _place(epoch, 0, step, now)
    if saved.records != now.setup.records:
        raise _WouldSkipOrRepeat("which of these records it had is not known")
    accumulation = saved.gradient_accumulation_steps
    same_step = batch_rows * accumulation == now.batch_rows * now.accumulation
    if _order_differs(record, at, now, same_step):
        raise _WouldSkipOrRepeat("its records would now come in another order")
    grouped_by = at.grouped_by or saved.per_device_train_batch_size * accumulation
    return _place(epoch, _batches_of(batches * batch_rows, now), step, now, grouped_by)


def _of_state(saved: Setup, state: TrainerState, now: Batching) -> Place | None:
    step, (part, whole) = state.global_step, math.modf(state.epoch or 0)
    epoch, anew = int(whole), now.setup.ignore_data_skip
    if not step or not (part or epoch):
        return None
    if not now.batches:
        if part and not anew and batch_changes(saved, now.setup):
            raise _WouldSkipOrRepeat("it doesn't say how far it read the stream")
        # For a stream, the Trainer counts an epoch as max_steps.
        steps = 0 if anew else round(part * state.max_steps)
        return Place(epoch, steps * now.accumulation) if part else None
    epochs, steps = divmod(step, now.steps(now.batches))
    if abs(epochs + steps * now.accumulation / now.batches - (whole + part)) < _EPOCH_ERROR:
        return None
    if anew or not part:
        return _place(epoch, 0, step, now)
    records, batch_rows = now.setup.records, _batch_rows(saved, now)
    batches = part * _length(records or 0, batch_rows, now.setup.dataloader_drop_last)
    if not records or abs(batches - round(batches)) > _EPOCH_ERROR * records:
        raise _WouldSkipOrRepeat("its epoch had other records or batches than this one")
    if type(now.sampler) not in (SeedableRandomSampler, SequentialSampler):
        raise _WouldSkipOrRepeat("it doesn't say in which order its records came")
    return _place(epoch, _batches_of(round(batches) * batch_rows, now), step, now)


def _order_differs(record: ResumeRecord, at: Position, now: Batching, same_step: bool) -> bool:
    saved, other_ranks = record.setup, record.setup.world_size != now.setup.world_size
    if now.sampler is None:
        workers = max(saved.dataloader_num_workers, now.setup.dataloader_num_workers)
        own_readers = not now.one_reader or record.one_reader is False
        return workers > 1 or at.feed.stream_drew or (own_readers and other_ranks)
    if saved.train_sampling_strategy != now.setup.train_sampling_strategy:
        return True
    if type(now.sampler) is RandomSampler:  # Accelerate seeds it in another way for one process.
        return other_ranks and 1 in (saved.world_size, now.setup.world_size)
    is_known = type(now.sampler) in (SeedableRandomSampler, SequentialSampler, LengthGroupedSampler)
    return not (is_known or same_step)


def _batches_of(records: int, now: Batching) -> int:
    step_rows = now.batch_rows * now.accumulation
    if records % step_rows:
        raise _WouldSkipOrRepeat(
            f"its {records:,} records are no whole number of steps of {step_rows:,} rows",
            f" Or choose a batch size and accumulation whose steps divide {records:,} records.",
        )
    return min(records // now.batch_rows, now.batches or records)


def _place(
    epoch: int, batches: int, step: int, now: Batching, grouped_by: int | None = None
) -> Place:
    if not now.batches:  # One pass over a stream may take at most max_steps, plus this.
        return Place(epoch, batches, min(step - now.steps(batches), 0))
    shift = step - epoch * now.steps(now.batches) - now.steps(batches)
    return Place(epoch, batches, shift, grouped_by)


def _batch_rows(saved: Setup, now: Batching) -> int:
    """Of a run that didn't store them. What else decides them is taken to be as it is now."""
    return max(round(now.batch_rows * _nominal_rows(saved) / _nominal_rows(now.setup)), 1)


def _nominal_rows(of: Setup) -> float:
    return of.per_device_train_batch_size * of.world_size / of.context_parallel_size


def _length(records: int, batch_rows: int, drop_last: bool) -> int:
    return records // batch_rows if drop_last else math.ceil(records / batch_rows)
