"""Follows a run through its epochs, and brings a resumed one back to the same place."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers.trainer_callback import TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from optimum_gaudi_ext.checkpoints import callback_states
from optimum_gaudi_ext.checkpoints.epoch_iterator import EpochIterator
from optimum_gaudi_ext.checkpoints.generators import Generators, sampler_of, to_plain
from optimum_gaudi_ext.checkpoints.place import Place
from optimum_gaudi_ext.checkpoints.record import Logs, Position
from optimum_gaudi_ext.checkpoints.resume import Resume
from optimum_gaudi_ext.checkpoints.workers import Workers
from optimum_gaudi_ext.runtime.attributes import swapped

CONTROL_FLAGS = ("should_log", "should_evaluate", "should_save")


@dataclass(frozen=True)
class Restorable:
    """What a trainer has that a resume restores."""

    callbacks: list[Any]
    holders: tuple[Any, Any, Any]  # Of generators: the collator, the training and evaluation data.
    load_rng_state: Callable[[], None]
    load_logs: Callable[[Logs], None]


class Progress(TrainerCallback):
    """Where one run is in its data."""

    writes_no_files = True

    def __init__(
        self, resume: Resume, state: Any, by_step: Place, parts: Restorable, workers: Workers
    ) -> None:
        self._parts, self._workers, self._place = parts, workers, resume.place or by_step
        # Until the first epoch ends: what the checkpoint says.
        self._saved = saved = resume.record.position if resume.record else None
        self._saved_logs = resume.record.logs if resume.record else None
        self._epoch: EpochIterator | None = None
        self._epoch_ended = self._data_ended = self._generators_due = self._loader_is_own = False
        self._taken = 0  # The batches of this epoch that the loop has been handed.
        self._is_followed = True
        self._states_due = resumes = bool(resume.checkpoint)
        self.first_step: int = saved.first_step if saved else state.global_step
        self.loads_rng_state = saved is None  # Else the Trainer's moment is too late for the data.
        workers.set_used_rng(bool(saved and saved.workers_drew))
        self._restore_callbacks(state)
        self._finished = resumes and state.global_step >= state.max_steps
        if saved:
            self._finished |= callback_states.had_stopped_early(parts.callbacks, state)
        is_over = self._finished and (not saved or saved.epoch_ended or not self._place.batches)
        self.first_place = Place(state.num_train_epochs, 0) if is_over else self._place

    def _restore_callbacks(self, state: Any) -> None:
        if self._states_due:
            callback_states.restore(self._parts.callbacks, state)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._saved_logs:
            self._parts.load_logs(self._saved_logs)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        self._epoch_ended = self._data_ended = False
        self._restore_callbacks(state)  # Their on_train_begin and --eval_on_start changed them.
        self._states_due, self._generators_due = False, bool(self._saved)
        self._epoch, self._taken = None, self._place.batches
        self.follow(keywords["train_dataloader"])
        control.should_training_stop |= bool(self._saved and self._taken and self._finished)

    def follow(self, loader: Any) -> None:
        """The loader that this epoch reads."""
        if self._epoch and self._epoch.loader is loader:
            return
        self._workers.watch(loader)
        self._sampler, (collator, dataset, evaluation) = sampler_of(loader), self._parts.holders
        self._generators = Generators(
            collator=collator,
            dataset=dataset,
            sampler=self._sampler,
            evaluation=evaluation,
            loader_collator=getattr(loader, "collate_fn", None),
            loader_dataset=getattr(loader, "dataset", None),
        )
        self._epoch = EpochIterator(loader, self._place.epoch, self._generators, self._workers)
        if (saved := self._saved) and self._place.batches:
            self._epoch.begin_at(saved.feed)
            if self._finished or saved.feed_ended or self._epoch.is_used_up:
                self._epoch.source = iter(())
        else:
            self._restore_generators()
            self._epoch.begin(self._place.batches)

    @contextlib.contextmanager
    def generators_restored(self, control: Any) -> Iterator[None]:
        """For what was still to do when the checkpoint was written."""
        assert self._saved is not None
        assert self._epoch is not None
        self._restore_generators()
        yield
        self._saved = replace(self._saved, generators=self._generators.read())
        self._generators_due = True
        if control.should_training_stop:
            self._epoch.source = iter(())

    def use_own_loader(self) -> None:
        """A subclass has skipped to the place in a way of its own."""
        if self._epoch and self._saved:
            self._loader_is_own = True
            self._epoch.rewind()

    def batches(self, stock: Iterator[Any], each: Callable[[Any], Any]) -> Iterator[Any]:
        """To use in place of the loop's own iterator."""
        if (epoch := self._epoch) is None:
            return map(each, stock)
        epoch.each = each
        if epoch.source is None and self._saved and self._place.batches:
            with self._grouped_as_before():
                epoch.go_on_with(stock) if self._loader_is_own else epoch.fetch_again()
        elif epoch.source is None:
            epoch.source = stock
        self._restore_generators()
        return epoch

    def _grouped_as_before(self) -> contextlib.AbstractContextManager[None]:
        """The sampler's order depends on the batch size, and is fixed at the first batch."""
        if self._place.grouped_by and isinstance(self._sampler, LengthGroupedSampler):
            return swapped(self._sampler, "batch_size", self._place.grouped_by)
        return contextlib.nullcontext()

    def _restore_generators(self) -> None:
        if self._generators_due and self._saved:
            self._generators_due = False
            with swapped(self, "loads_rng_state", True):
                self._parts.load_rng_state()
            self._generators.write(self._saved.generators)

    def note_taken(self, batches: int) -> None:
        self._taken += batches

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._epoch and self._epoch.source is None:  # A subclass's own loop reads the loader.
            self._is_followed = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._epoch is not None
        self._restore_generators()
        self._saved, self._epoch_ended = None, True
        self._place = Place(self._place.epoch + 1, 0, self._place.step_shift)
        # A run that is stopped within an epoch may be given more steps later.
        self._data_ended = self._epoch.is_used_up or not control.should_training_stop
        self._epoch.source = None  # Ends its workers.

    def position(self, control: Any) -> Position | None:
        """None if a subclass reads ahead, or by itself. Then only the step tells the place."""
        epoch = self._epoch
        if not (epoch and self._is_followed and (self._data_ended or epoch.batches == self._taken)):
            return None
        return Position(
            epoch=epoch.number,
            epoch_ended=self._epoch_ended,
            feed=epoch.feed(),
            feed_ended=self._data_ended or control.should_epoch_stop,
            generators=to_plain(self._generators.read()),
            workers_drew=self._workers.used_rng,
            first_step=self.first_step,
            step_shift=self._place.step_shift,
            grouped_by=self._place.grouped_by,
        )
