"""Follows a trainer through its epochs, and brings a resumed one back to the same place."""

from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import EarlyStoppingCallback, TrainerCallback

from optimum_gaudi_ext.training.checkpoints.feed import Feed
from optimum_gaudi_ext.training.checkpoints.generators import Generators, sampler_of, to_plain
from optimum_gaudi_ext.training.checkpoints.workers import Workers


class Progress(TrainerCallback):
    """Where a run is in its data, and the sums that it has not logged yet."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._workers: Workers = trainer._workers
        self.feed: Feed | None = None

    def start(self, stock_place: tuple[int, int], record: dict[str, Any] | None) -> tuple[int, int]:
        """Returns the epoch to run first, and the batches that it has had."""
        trainer, state = self._trainer, self._trainer.state
        self._record, self.feed, self._epoch_ended = record, None, False
        self._generators_due = False
        self.first_step = record["first_step"] if record else state.global_step
        self._workers.set_drew(bool(record and record["workers_drew"]))
        self._epoch, self._skipped = stock_place
        self._finished = bool(trainer._resumed) and state.global_step >= state.max_steps
        if record:
            self._finished |= self._restore_patience()
            self._epoch, self._skipped = record["epoch"], record["feed"]["batches"]
            if record["epoch_ended"] and record["feed_ended"]:
                self._epoch, self._skipped = self._epoch + 1, 0
        if self._finished and (not record or record["epoch_ended"]):
            return state.num_train_epochs, 0
        return self._epoch, self._skipped

    def _restore_patience(self) -> bool:
        """Returns whether it had run out."""
        saved = self._trainer.state.stateful_callbacks.get(EarlyStoppingCallback.__name__)
        for callback in self._trainer.callback_handler.callbacks:
            if type(callback) is EarlyStoppingCallback and isinstance(saved, dict):
                count = saved["attributes"]["early_stopping_patience_counter"]
                callback.early_stopping_patience_counter = count
                return bool(count >= callback.early_stopping_patience)
        return False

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
        if record:
            self._restore_patience()  # --eval_on_start has counted against it.
            self._generators_due = True
        if record and self._skipped:
            self.feed.go_to(record["feed"], not (self._finished or record["feed_ended"]))
            control.should_training_stop |= self._finished
        else:
            self._restore_generators()
            self.feed.begin()
            self.feed.batches = self._skipped  # By the parent, for a checkpoint with no record.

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
        self._epoch_ended = True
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
            "logged_step": trainer._globalstep_last_logged,
            "logged_loss": trainer._total_loss_scalar,
            "unlogged_loss": trainer._tr_loss.item(),
        }
