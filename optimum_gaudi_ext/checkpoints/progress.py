"""Follows a run through its epochs, and brings a resumed one back to the same place."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from optimum_gaudi_ext.checkpoints import callback_states
from optimum_gaudi_ext.checkpoints.epoch_iterator import EpochIterator
from optimum_gaudi_ext.checkpoints.generators import Generators, sampler_of, to_plain
from optimum_gaudi_ext.checkpoints.place import DataPosition
from optimum_gaudi_ext.checkpoints.workers import Workers
from optimum_gaudi_ext.runtime.attributes import swapped

CONTROL_FLAGS = ("should_log", "should_evaluate", "should_save")


class Stateful(Protocol):
    """Its state is plain data. All parts share one record, so their keys must differ."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any], /) -> None: ...


class LossSums(NamedTuple):
    unlogged: torch.Tensor
    logged: float
    logged_step: int


@dataclass(frozen=True)
class SavedLossSums:
    """With them, a resumed run logs the losses of an unbroken one."""

    get: Callable[[], LossSums]
    set: Callable[[LossSums], None]

    def state_dict(self) -> dict[str, Any]:
        unlogged, logged, step = self.get()
        return {"unlogged_loss": unlogged.item(), "logged_loss": logged, "logged_step": step}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        unlogged = self.get().unlogged + saved["unlogged_loss"]
        self.set(LossSums(unlogged, saved["logged_loss"], saved["logged_step"]))


class Progress(TrainerCallback):
    """Where a run is in its data."""

    writes_no_files = True

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.parts: tuple[Stateful, ...] = ()
        self.epoch: EpochIterator | None = None

    def prepare(
        self, callbacks: list[Any], sources: tuple[Any, ...], load_rng_state: Callable[[], None]
    ) -> None:
        """`sources` may hold random generators: the collator, the training and evaluation data."""
        self._callbacks, self._sources, self._load_rng_state = callbacks, sources, load_rng_state

    def start(
        self, state: Any, place: DataPosition, record: dict[str, Any] | None, resumes: bool
    ) -> tuple[int, int]:
        """Returns the epoch to run first, and the batches that it has had."""
        self._record, self.epoch, self._epoch_ended = record, None, False
        self._generators_due, self._states_due = False, resumes
        self.first_step = record["first_step"] if record else state.global_step
        self._workers.set_used_rng(bool(record and record["workers_drew"]))
        self._number, self._skipped = place.epoch, place.batches
        self._step_shift, self._grouped_by = place.step_shift, place.grouped_by
        self._finished = resumes and state.global_step >= state.max_steps
        self._restore_callbacks(state)
        if record:
            self._finished |= callback_states.had_stopped_early(self._callbacks, state)
        if self._finished and (not record or record["epoch_ended"] or not self._skipped):
            return state.num_train_epochs, 0
        return self._number, self._skipped

    def _restore_callbacks(self, state: Any) -> None:
        if self._states_due:
            callback_states.restore(self._callbacks, state)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for part in self.parts:
            if self._record:
                part.load_state_dict(self._record)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        loader, record = keywords["train_dataloader"], self._record
        self._workers.watch(loader)
        collator, dataset, evaluation = self._sources
        self._generators = Generators(
            collator=collator,
            dataset=dataset,
            sampler=sampler_of(loader),
            evaluation=evaluation,
            loader_collator=getattr(loader, "collate_fn", None),
            loader_dataset=getattr(loader, "dataset", None),
        )
        self.epoch = EpochIterator(loader, self._number, self._generators, self._workers)
        self._epoch_ended = self._data_ended = False
        self._restore_callbacks(state)  # Their on_train_begin and --eval_on_start changed them.
        self._states_due, self._generators_due = False, bool(record)
        if record and self._skipped:
            with self._grouped_as_before(sampler_of(loader)):
                self.epoch.go_to(record["feed"], not (self._finished or record["feed_ended"]))
            control.should_training_stop |= self._finished
        else:
            self._restore_generators()
            self.epoch.begin()
            self.epoch.batches = self._skipped  # By the Trainer, for a checkpoint with no record.

    def _grouped_as_before(self, sampler: Any) -> contextlib.AbstractContextManager[None]:
        """Its order depends on the batch size, and is fixed at the first batch."""
        if self._grouped_by and isinstance(sampler, LengthGroupedSampler):
            return swapped(sampler, "batch_size", self._grouped_by)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def generators_restored(self, control: Any) -> Iterator[None]:
        """For what was still to do when the checkpoint was written."""
        assert self._record is not None
        assert self.epoch is not None
        self._restore_generators()
        yield
        self._record = {**self._record, "generators": self._generators.read()}
        self._generators_due = True
        if control.should_training_stop:
            self.epoch.source = iter(())

    def batches(self, stock_iterator: Iterator[Any]) -> Iterator[Any]:
        if self.epoch is None:
            return stock_iterator
        self._restore_generators()
        if self.epoch.source is None:
            self.epoch.source = stock_iterator
        return self.epoch

    def _restore_generators(self) -> None:
        if self._generators_due and self._record:
            self._generators_due = False
            self._load_rng_state()
            self._generators.write(self._record["generators"])

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.epoch is not None
        self._restore_generators()
        self._record, self._number, self._skipped = None, self._number + 1, 0
        self._epoch_ended, self._grouped_by = True, None
        # A run that is stopped within an epoch may be given more steps later.
        self._data_ended = self.epoch.is_used_up or not control.should_training_stop
        self.epoch.source = None  # Ends its workers.

    def record(self, control: Any) -> dict[str, Any]:
        """The keys are those of checkpoint format 1."""
        if self.epoch is None:
            return {}
        return {
            "epoch": self.epoch.number,
            "epoch_ended": self._epoch_ended,
            "feed": self.epoch.position(),
            "feed_ended": self._data_ended or control.should_epoch_stop,
            "generators": to_plain(self._generators.read()),
            "workers_drew": self._workers.used_rng,
            "first_step": self.first_step,
            "step_shift": self._step_shift,
            "grouped_by": self._grouped_by,
            **{key: value for part in self.parts for key, value in part.state_dict().items()},
        }
