"""Follows a trainer through its epochs, and brings a resumed one back to the same place."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints import callback_states
from optimum_gaudi_ext.training.checkpoints.feed import Feed
from optimum_gaudi_ext.training.checkpoints.generators import Generators, sampler_of, to_plain
from optimum_gaudi_ext.training.checkpoints.place import Place
from optimum_gaudi_ext.training.checkpoints.workers import Workers


class Progress(TrainerCallback):
    """Where a run is in its data, and the sums that it has not logged yet."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._workers: Workers = trainer._workers
        self.feed: Feed | None = None

    def start(self, place: Place, record: dict[str, Any] | None) -> tuple[int, int]:
        """Returns the epoch to run first, and the batches that it has had."""
        trainer, state = self._trainer, self._trainer.state
        self._record, self.feed, self._epoch_ended = record, None, False
        self._generators_due = False
        self.first_step = record["first_step"] if record else state.global_step
        self._workers.set_drew(bool(record and record["workers_drew"]))
        self._epoch, self._skipped = place.epoch, place.batches
        self._step_shift, self._grouped_by = place.step_shift, place.grouped_by
        self._finished = bool(trainer._resumed) and state.global_step >= state.max_steps
        self._states_due = bool(trainer._resumed)
        self._restore_callbacks()
        if record:
            callbacks = trainer.callback_handler.callbacks
            self._finished |= callback_states.had_stopped_early(callbacks, state)
        if self._finished and (not record or record["epoch_ended"] or not self._skipped):
            return state.num_train_epochs, 0
        return self._epoch, self._skipped

    def _restore_callbacks(self) -> None:
        if self._states_due:
            callback_states.restore(self._trainer.callback_handler.callbacks, self._trainer.state)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if record := self._record:
            self._trainer._tr_loss += record["unlogged_loss"]
            self._trainer._total_loss_scalar = record["logged_loss"]
            self._trainer._globalstep_last_logged = record["logged_step"]

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        loader, record = keywords["train_dataloader"], self._record
        self._workers.watch(loader)
        self._generators = Generators(
            collator=self._trainer.data_collator,
            dataset=self._trainer.train_dataset,
            sampler=sampler_of(loader),
            evaluation=self._trainer.eval_dataset,
            loader_collator=getattr(loader, "collate_fn", None),
            loader_dataset=getattr(loader, "dataset", None),
        )
        self.feed = Feed(loader, self._epoch, self._generators, self._workers)
        self._epoch_ended = self._feed_ended = False
        self._restore_callbacks()  # Their on_train_begin and --eval_on_start have changed them.
        self._states_due, self._generators_due = False, bool(record)
        if record and self._skipped:
            with self._grouped_as_before(sampler_of(loader)):
                self.feed.go_to(record["feed"], not (self._finished or record["feed_ended"]))
            control.should_training_stop |= self._finished
        else:
            self._restore_generators()
            self.feed.begin()
            self.feed.batches = self._skipped  # By the parent, for a checkpoint with no record.

    def _grouped_as_before(self, sampler: Any) -> contextlib.AbstractContextManager[None]:
        """Its order depends on the batch size, and is fixed at the first batch."""
        if self._grouped_by and isinstance(sampler, LengthGroupedSampler):
            return swapped(sampler, "batch_size", self._grouped_by)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def as_at_the_save(self) -> Iterator[None]:
        """For what was still to do when the checkpoint was written."""
        assert self._record is not None
        assert self.feed is not None
        self._restore_generators()
        yield
        self._record = {**self._record, "generators": self._generators.read()}
        self._generators_due = True
        if self._trainer.control.should_training_stop:
            self.feed.source = iter(())

    def fed_by(self, stock_iterator: Iterator[Any]) -> Feed:
        assert self.feed is not None
        self._restore_generators()
        if self.feed.source is None:
            self.feed.source = stock_iterator
        return self.feed

    def _restore_generators(self) -> None:
        if self._generators_due and self._record:
            self._generators_due = False
            self._trainer._load_device_generator()
            self._generators.write(self._record["generators"])

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.feed is not None
        self._restore_generators()
        self._record, self._epoch, self._skipped = None, self._epoch + 1, 0
        self._epoch_ended, self._grouped_by = True, None
        # A run that is stopped within an epoch may be given more steps later.
        self._feed_ended = self.feed.is_used_up or not control.should_training_stop
        self.feed.source = None  # Ends its workers.

    def record(self) -> dict[str, Any]:
        if self.feed is None:
            return {}
        trainer = self._trainer
        return {
            "epoch": self.feed.epoch,
            "epoch_ended": self._epoch_ended,
            "feed": self.feed.position(),
            "feed_ended": self._feed_ended or trainer.control.should_epoch_stop,
            "generators": to_plain(self._generators.read()),
            "workers_drew": self._workers.drew,
            "first_step": self.first_step,
            "step_shift": self._step_shift,
            "grouped_by": self._grouped_by,
            "logged_step": trainer._globalstep_last_logged,
            "logged_loss": trainer._total_loss_scalar,
            "unlogged_loss": trainer._tr_loss.item(),
        }
