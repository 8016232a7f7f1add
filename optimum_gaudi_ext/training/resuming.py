"""Picks the checkpoint to go on from, and brings the run back to exactly where it was."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import IterableDataset
from transformers.trainer_utils import SaveStrategy, has_length

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints import earlier_runs, foreign, manifest, place, setup
from optimum_gaudi_ext.training.checkpoints.folder import Folder, require_whole
from optimum_gaudi_ext.training.checkpoints.generators import sampler_of
from optimum_gaudi_ext.training.checkpoints.progress import Progress
from optimum_gaudi_ext.training.checkpoints.workers import Workers, catch_up
from optimum_gaudi_ext.training.saving import SavingMixin


class ResumingMixin(SavingMixin):
    _record: dict[str, Any] | None = None  # Of the resumed checkpoint, if it fits this run.
    _progress: Progress | None = None
    _workers: Workers
    _place: place.Place | None = None  # Where to go on, unless the parent knows it.
    _batching: place.Batching | None = None
    _is_closing = False

    @contextlib.contextmanager
    def _resumable(self, folder: Folder, asked: Any) -> Iterator[str | None]:
        """Yields the checked checkpoint, for the parent's `train`."""
        self._saved_step, self._kept_step, self._damaged_steps = None, None, frozenset()
        self._resumed = self._choose(folder, asked) if asked else None
        self._earlier_runs = self._used_folder = None
        if self._resumed:
            self._read_records(folder, self._resumed)
        self._progress = Progress(self)
        self.add_callback(self._progress)  # Now, so that it comes after the user's.
        self._workers.set_needed(True)
        try:
            yield str(self._resumed) if self._resumed else None
        finally:
            self._workers.set_needed(False)
            self.remove_callback(self._progress)
            self._progress = self._record = self._resumed = self._place = self._batching = None

    def _choose(self, folder: Folder, asked: Any) -> Path | None:
        if asked is not True and not self._is_what_a_kill_left(folder, Path(asked)):
            # It may lie on another disk than the output folder.
            checks = self.args.local_process_index == 0 or folder.is_keeper
            notices = require_whole(Path(asked), foreign.inspect_trainers, folder.hosts, checks)
            self._planner.report_anew(notices)
            return Path(asked)
        choice = folder.newest_whole(foreign.inspect_trainers)
        self._damaged_steps = choice.passed_over
        self._planner.report_anew(choice.notices)
        return choice.checkpoint

    def _is_what_a_kill_left(self, folder: Folder, named: Path) -> bool:
        """`get_last_checkpoint` returns it if the job's own code made the folder, or wrote on."""
        is_last = folder.numbers()[-1:] == [folder.number_of(named)]
        return folder.hosts.gather(is_last and foreign.is_left_by_a_kill(named))[0]

    def _read_records(self, folder: Folder, checkpoint: Path) -> None:
        def read(file: Path) -> Any:
            return json.loads(file.read_bytes()) if file.exists() else None

        first_rank: Any = None
        with folder.hosts.together():
            if not manifest.is_ours(checkpoint):
                foreign.require_safe_pickles(checkpoint)
            self._record = read(manifest.record_file(checkpoint, self.args.process_index))
            if self.args.process_index == 0:
                state = json.loads((checkpoint / "trainer_state.json").read_bytes())
                state.pop("log_history", None)
                record = self._record or {}
                first_rank = record, record.get("setup") or setup.guess(checkpoint, state), state
        self._first_record, self._saved_setup, self._saved_state = folder.hosts.gather(first_rank)[
            0
        ]
        self._kept_step = self._first_record.get("kept_step")
        if folder.number_of(checkpoint) is not None:
            noted = (self._record or self._first_record).get(earlier_runs.KEY, {})
            self._earlier_runs = earlier_runs.note(earlier_runs.still_there(folder.path, noted))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """With other batches than before, the rows that are left make another number of steps."""
        values = super().set_initial_training_values(args, dataloader)
        self._batching = self._batching_of(dataloader)
        if not (self._resumed and self._folder):
            return values
        with self._folder.hosts.together():
            self._place = self._find_place(self._resumed, self._batching)
        self._planner.report_anew(
            setup.compare(self._resumed, self._saved_setup, self._batching.setup)
        )
        if not (self._place and (shift := self._place.step_shift)):
            return values
        epochs, epoch_steps, examples, samples, step_rows, epoch_batches, steps = values
        if not self._batching.batches:
            epoch_steps -= shift
            epoch_batches = epoch_steps * args.gradient_accumulation_steps
        elif args.max_steps > 0:
            epochs = math.ceil((steps - shift) / epoch_steps)
        else:
            steps += shift
        return epochs, epoch_steps, examples, samples, step_rows, epoch_batches, steps

    def _batching_of(self, loader: Any) -> place.Batching:
        args, is_stream = self.args, isinstance(getattr(loader, "dataset", None), IterableDataset)
        rows = self.get_total_train_batch_size(args) // args.gradient_accumulation_steps
        return place.Batching(
            setup.describe(self),
            self._train_batch_size if self.accelerator.split_batches else rows,
            len(loader) if has_length(loader) else None,
            None if is_stream else sampler_of(loader),
            args.world_size == 1 or isinstance(loader, DataLoaderDispatcher),
        )

    def _find_place(self, checkpoint: Path, now: place.Batching) -> place.Place | None:
        """It also fits the record to that place."""
        saved, state = self._saved_setup, self._saved_state
        same_ranks = all(
            saved.get(n) == now.setup[n] for n in ("world size", "context_parallel_size")
        )
        record = self._record if same_ranks and self._record else self._first_record
        if "feed" not in record:
            self._record = None
            return place.of_state(checkpoint, saved, state, now)
        found = place.of_record(checkpoint, record, state, now)
        if setup.batches_differ(saved, now.setup) and found.batches:
            feed = {**record["feed"], "batches": found.batches, "newest": None}
            record = {**record, "feed": feed}
        if not same_ranks:
            record = {**record, "unlogged_loss": _mean_unlogged_loss(checkpoint, record)}
        self._record = record
        return found

    def _init_training_state(self, *positional: Any, **keywords: Any) -> tuple[int, int]:
        """The parent works the place out from the step, which is wrong for streams and edges."""
        by_step = place.Place(*super()._init_training_state(*positional, **keywords))
        assert self._progress is not None
        assert self._folder is not None
        if self._resumed:
            self._saved_step, self._used_folder = self.state.global_step, self._folder
            self.state.train_batch_size = self._train_batch_size
            if cause := self._why_the_best_cannot_load():
                self._planner.report_anew(
                    [f"{cause} Unless a better one follows, that is an error."]
                )
        self._planner.report_anew(self._note_earlier_runs(self._folder, self._first_save()))
        return self._progress.start(self._place or by_step, self._record)

    def _first_save(self) -> float:
        """The step up to which older checkpoints count as this run's, as in the parent."""
        assert self._batching is not None
        state, batches = self.state, self._batching.batches
        if self._resumed:
            return state.global_step
        if self.args.save_strategy == SaveStrategy.NO:
            return math.inf
        if self.args.save_strategy == SaveStrategy.STEPS:
            return min(state.save_steps or math.inf, state.max_steps)
        by_epoch = self.args.save_strategy == SaveStrategy.EPOCH and batches
        return min(self._batching.steps(batches or 0) if by_epoch else 1, state.max_steps)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._record:  # The parent's moment is too late for data that draws numbers.
            super()._load_rng_state(checkpoint)

    def _load_device_generator(self) -> None:
        super()._load_rng_state(str(self._resumed))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        if self._progress and self._progress.feed:
            epoch_iterator = self._fed(epoch_iterator)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _fed(self, stock_iterator: Iterator[Any]) -> Iterator[Any]:
        assert self._progress is not None
        return self._progress.fed_by(stock_iterator)

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        figure = f"{keywords.get('metric_key_prefix', 'eval')}_runtime"
        earlier = sum(figure in log for log in self.state.log_history) if self._resumed else 0
        catch_up(dataloader, earlier)
        self._workers.watch(dataloader)
        if self._progress:
            self._workers.ready(dataloader, used_before=earlier > 0)
        return super().evaluation_loop(dataloader, *positional, **keywords)

    def _resume_record(self) -> dict[str, Any]:
        record = {**super()._resume_record(), "setup": setup.describe(self)}
        if not (self._progress and self._batching):
            return record
        batching = {
            "batch_rows": self._batching.batch_rows,
            "one_reader": self._batching.one_reader,
        }
        return {**record, **batching, **self._progress.record()}

    def _finalize_training(self, *positional: Any, **keywords: Any) -> Any:
        with swapped(self, "_is_closing", True):
            return super()._finalize_training(*positional, **keywords)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """The first log after the last step is the parent's summary, which forgets the resume."""
        is_summary, self._is_closing = self._is_closing, False
        if is_summary and "train_loss" in logs and self._progress and self._resumed:
            steps = self.state.global_step - self._progress.first_step
            logs["train_loss"] = self._total_loss_scalar / max(steps, 1)
        super().log(logs, start_time)


def _mean_unlogged_loss(checkpoint: Path, first_record: dict[str, Any]) -> float:
    files = checkpoint.glob(manifest.record_file(checkpoint, "*").name)
    records = [json.loads(file.read_bytes()) for file in files] or [first_record]
    return float(sum(record["unlogged_loss"] for record in records) / len(records))
