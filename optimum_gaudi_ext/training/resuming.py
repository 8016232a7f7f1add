"""Picks the checkpoint to go on from, and brings the run back to exactly where it was."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.training.checkpoints import foreign, manifest, setup
from optimum_gaudi_ext.training.checkpoints.folder import Folder, require_whole
from optimum_gaudi_ext.training.checkpoints.progress import Progress
from optimum_gaudi_ext.training.checkpoints.workers import Workers, catch_up
from optimum_gaudi_ext.training.saving import SavingMixin


class ResumingMixin(SavingMixin):
    _record: dict[str, Any] | None = None  # Of the resumed checkpoint, if it fits this run.
    _progress: Progress | None = None
    _workers: Workers

    @contextlib.contextmanager
    def _resumable(self, folder: Folder, asked: Any) -> Iterator[str | None]:
        """Yields the checked checkpoint, for the parent's `train`."""
        self._saved_step, self._kept_step, self._damaged_steps = None, None, frozenset()
        self._resumed = self._choose(folder, asked) if asked else None
        self._record = self._read_record(folder, self._resumed) if self._resumed else None
        self._progress = Progress(self)
        self.add_callback(self._progress)  # Now, so that it comes after the user's.
        self._workers.set_needed(True)
        try:
            yield str(self._resumed) if self._resumed else None
        finally:
            self._workers.set_needed(False)
            self.remove_callback(self._progress)
            self._progress = self._record = self._resumed = None

    def _choose(self, folder: Folder, asked: Any) -> Path | None:
        if asked is not True:
            # It may lie on another disk than the output folder.
            checks = self.args.local_process_index == 0 or folder.is_keeper
            require_whole(Path(asked), foreign.inspect_trainers, folder.hosts, checks)
            return Path(asked)
        choice = folder.newest_whole(foreign.inspect_trainers)
        self._damaged_steps = choice.passed_over
        self._planner.report_anew(choice.notices)
        return choice.checkpoint

    def _read_record(self, folder: Folder, checkpoint: Path) -> dict[str, Any] | None:
        file = manifest.record_file(checkpoint, self.args.process_index)
        with folder.hosts.together():
            if not manifest.is_ours(checkpoint):
                foreign.require_safe_pickles(checkpoint)
            record = json.loads(file.read_text()) if file.exists() else None
        saved = folder.hosts.gather(record and record.get("setup"))[0] or setup.guess(checkpoint)
        notices, same_batches = setup.compare(checkpoint, saved, setup.describe(self))
        self._planner.report_anew(notices)
        self._kept_step = record and record["kept_step"]
        usable = record and "feed" in record and foreign.has_training_state(checkpoint)
        return record if all(folder.hosts.gather(bool(usable and same_batches))) else None

    def _init_training_state(self, *positional: Any, **keywords: Any) -> tuple[int, int]:
        """The parent works the place out from the step, which is wrong for streams and edges."""
        place = super()._init_training_state(*positional, **keywords)
        assert self._progress is not None
        if self._resumed:
            self._saved_step = self.state.global_step
            if cause := self._why_the_best_cannot_load():
                self._planner.report_anew(
                    [f"{cause} Unless a better one follows, that is an error."]
                )
        return self._progress.start(place, self._record)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._record:  # The parent's moment is too late for data that draws numbers.
            super()._load_rng_state(checkpoint)

    def _load_device_generator(self) -> None:
        super()._load_rng_state(str(self._resumed))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        if self._progress and self._progress.feed:
            epoch_iterator = self._progress.fed_by(epoch_iterator)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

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
        return {**record, **self._progress.record()} if self._progress else record

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs and self._progress and self._resumed:
            steps = self.state.global_step - self._progress.first_step
            logs["train_loss"] = self._total_loss_scalar / max(steps, 1)
        super().log(logs, start_time)
