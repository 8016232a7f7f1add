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
from optimum_gaudi_ext.parallel.global_batch import GlobalBatch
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
    size: GlobalBatch
    batches: int | None  # In an epoch. A stream doesn't say.
    sampler: Any
    one_reader: bool  # Whether all the records of a stream pass through one rank.

    def steps(self, batches: int) -> int:
        return math.ceil(batches / self.size.accumulation)


def global_batch_of(record: ResumeRecord, now: Setup, flagged_rows: int) -> GlobalBatch:
    """`flagged_rows` are those of a batch on all ranks, as the flags make it `now`.

    If the run didn't store its own, what else decides them is taken to be as it is now.
    """
    saved = record.setup
    scaled = max(round(flagged_rows * _nominal_rows(saved) / _nominal_rows(now)), 1)
    rows = record.batch_rows or scaled
    return GlobalBatch(record.step_rows or rows * saved.gradient_accumulation_steps, rows)


def find(
    checkpoint: Path, record: ResumeRecord, size: GlobalBatch, state: TrainerState, now: Batching
) -> Place | None:
    """`size` is the checkpoint's. Returns None if the Trainer, which goes by the step, is right."""
    try:
        if record.position:
            return _of_position(record, record.position, size, state, now)
        return _of_state(record.setup, size, state, now)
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


def _of_position(
    record: ResumeRecord, at: Position, size: GlobalBatch, state: TrainerState, now: Batching
) -> Place:
    saved, epoch, batches, ended = record.setup, at.epoch, at.feed.batches, at.feed_ended
    step, anew = state.global_step, now.setup.ignore_data_skip
    if not batch_changes(saved, now.setup) and size == now.size:
        if ended and at.epoch_ended:
            return Place(epoch + 1, 0, at.step_shift)
        if anew:
            return Place(epoch + (ended or batches == now.batches), 0, at.step_shift)
        return Place(epoch, batches, at.step_shift, at.grouped_by)

    if saved.records is not None:  # Their number doesn't tell, as a sampler may repeat them.
        ended = ended or (state.epoch or 0) > epoch + 1 - _EPOCH_ERROR
    if ended and (at.epoch_ended or anew or not now.batches):
        return _place(epoch + 1, 0, step, now)
    if ended and now.batches:  # The epoch's own evaluation is still to come.
        return _place(epoch, now.batches, step, now)
    if anew:
        return _place(epoch, 0, step, now)
    if saved.records != now.setup.records:
        raise _WouldSkipOrRepeat("which of these records it had is not known")
    if _order_differs(record, at, now, same_step=size.step_rows == now.size.step_rows):
        raise _WouldSkipOrRepeat("its records would now come in another order")
    grouped_by = at.grouped_by or saved.rows_of_a_rank
    return _place(epoch, _batches_of(size.rows_in(batches), now), step, now, grouped_by)


def _of_state(saved: Setup, size: GlobalBatch, state: TrainerState, now: Batching) -> Place | None:
    step, (part, whole) = state.global_step, math.modf(state.epoch or 0)
    epoch, anew = int(whole), now.setup.ignore_data_skip
    if not step or not (part or epoch):
        return None
    if not now.batches:
        if part and not anew and batch_changes(saved, now.setup):
            raise _WouldSkipOrRepeat("it doesn't say how far it read the stream")
        # For a stream, the Trainer counts an epoch as max_steps.
        steps = 0 if anew else round(part * state.max_steps)
        return Place(epoch, steps * now.size.accumulation) if part else None
    epochs, steps = divmod(step, now.steps(now.batches))
    if abs(epochs + steps * now.size.accumulation / now.batches - (whole + part)) < _EPOCH_ERROR:
        return None
    if anew or not part:
        return _place(epoch, 0, step, now)
    records = now.setup.records
    batches = part * size.batches_of(records or 0, now.setup.dataloader_drop_last)
    if not records or abs(batches - round(batches)) > _EPOCH_ERROR * records:
        raise _WouldSkipOrRepeat("its epoch had other records or batches than this one")
    if type(now.sampler) not in (SeedableRandomSampler, SequentialSampler):
        raise _WouldSkipOrRepeat("it doesn't say in which order its records came")
    return _place(epoch, _batches_of(size.rows_in(round(batches)), now), step, now)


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
    if records % (step_rows := now.size.step_rows):
        raise _WouldSkipOrRepeat(
            f"its {records:,} records are no whole number of steps of {step_rows:,} rows",
            f" Or choose a batch size and accumulation whose steps divide {records:,} records. "
            "If only the number of ranks has changed, --keep_global_batch does that, or says why "
            "it can't.",
        )
    return min(now.size.batches_of(records), now.batches or records)


def _place(
    epoch: int, batches: int, step: int, now: Batching, grouped_by: int | None = None
) -> Place:
    if not now.batches:  # One pass over a stream may take at most max_steps, plus this.
        return Place(epoch, batches, min(step - now.steps(batches), 0))
    shift = step - epoch * now.steps(now.batches) - now.steps(batches)
    return Place(epoch, batches, shift, grouped_by)


def _nominal_rows(of: Setup) -> float:
    return of.per_device_train_batch_size * of.world_size / of.context_parallel_size
