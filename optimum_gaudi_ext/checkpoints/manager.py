"""A trainer's checkpoints: each counts only once it is whole, with what the job adds to it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.checkpoints import disk, inputs, own_code, stock_layout
from optimum_gaudi_ext.checkpoints.folder import Folder
from optimum_gaudi_ext.checkpoints.model_files import staged_model
from optimum_gaudi_ext.checkpoints.place import Place
from optimum_gaudi_ext.checkpoints.progress import Progress, Restorable
from optimum_gaudi_ext.checkpoints.record import ResumeRecord
from optimum_gaudi_ext.checkpoints.resume import Resume
from optimum_gaudi_ext.checkpoints.retention import Retention, best_steps
from optimum_gaudi_ext.checkpoints.workers import Workers, catch_up
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime.attributes import swapped


@dataclass
class Save:
    """A save that is due or under way. It lasts until its last `on_save` has returned."""

    end: ExitStack
    step: int | None = None  # Once it has begun.
    place: Path | None = None  # While the Trainer writes its own part there.
    error: BaseException | None = None  # Of writing the model.


class CheckpointManager:
    """Every rank calls each method, but for `saving_model`. `state` is the `TrainerState`."""

    def __init__(self, args: Any, report_once: Callable[[list[str]], None]) -> None:
        self._args, self._report_once = args, report_once
        self._workers = Workers()
        self.resume = Resume(args)
        self.progress: Progress | None = None  # Once a run has begun.
        self.saved_step: int | None = None  # The newest that this run wrote or came from.
        self._retention = Retention(args)
        self._claimed: Folder | None = None  # While we hold its lock.
        self._last_used: Folder | None = None  # That of the newest checkpoint, even after a run.
        self._save: Save | None = None
        self.is_running = self._saves_in_place = self._overrides_saving = self._watches = False

    # The output folder

    @property
    def is_claimed(self) -> bool:
        return self._claimed is not None

    @property
    def folder(self) -> Folder:
        assert self._claimed is not None
        return self._claimed

    @contextmanager
    def claimed(self, path: Path, outer: set[str], inner: set[str]) -> Iterator[None]:
        """The user's classes define the names `outer` around our mixin, and `inner` within it."""
        folder = Folder(path, CpuGroup(self._args.ddp_timeout_delta))
        self._saves_in_place = folder.group.any(own_code.runs_within_a_save(outer, inner))
        self._overrides_saving = self._saves_in_place or "_save_checkpoint" in outer
        with folder.claimed(self._report_once), swapped(self, "_claimed", folder):
            yield

    # A run

    @contextmanager
    def run(self, asked: Any, handler: Any, *models: Any) -> Iterator[str | None]:
        """Yields the checked checkpoint to go on from. `models` are any but the trained one."""
        args, folder = self._args, self.folder
        self.saved_step = self._last_used = None
        self.resume = resume = Resume(args)
        self._retention = Retention(args, resume.choose(folder, asked) if asked else frozenset())
        start = resume.start or folder.new_start(resume.checkpoint)
        sources = {
            *inputs.sources_of(handler.model, handler.processing_class, *models),
            *start.origin,
        }
        sources |= {one for one in (args.deepspeed, args.gaudi_config_name) if isinstance(one, str)}
        self._workers.set_needed(True)
        try:
            with (
                folder.restored_if_refused(lambda: self.progress is not None),
                swapped(self, "is_running", True),
            ):
                self._retention.note_start(folder, start, sources)
                yield str(resume.checkpoint) if resume.checkpoint else None
        finally:
            self._workers.set_needed(False)
            handler.pop_callback(Progress)
            self.resume, self.progress = Resume(args), None

    def begin(self, state: Any, by_step: Place, handler: Any, parts: Restorable) -> Place:
        """Once the Trainer has made or loaded its state. Returns where the loop is to start."""
        resume = self.resume
        self._retention.kept_step = resume.record.kept_step if resume.record else None
        if resume.checkpoint:
            self.saved_step, self._last_used = state.global_step, self.folder
            if cause := self._retention.why_the_best_cannot_load(self.folder, state):
                notice = f"{cause} Unless a better one follows, that is an error."
                report([notice], self._args.gaudi_strict)
        if interval := resume.save_interval(state):
            self._retention.check_saves(self.folder, state, interval, resume.checkpoint)
        self.progress = Progress(resume, state, by_step, parts, self._workers)
        handler.pop_callback(Progress)  # --auto_find_batch_size begins again.
        handler.add_callback(self.progress)
        return self.progress.first_place

    def before_evaluation(self, loader: Any, prefix: str, state: Any) -> None:
        logs = state.log_history if self.resume.checkpoint else ()
        earlier = sum(f"{prefix}_runtime" in log for log in logs)
        catch_up(loader, earlier)
        self._workers.watch(loader)
        if self.is_running:
            self._workers.ready(loader, used_before=earlier > 0)

    def keep_last_good(self) -> tuple[bool, Path | None]:
        """Call this at a NaN. Returns whether it is the first, and the checkpoint before that."""
        is_first = self._retention.kept_step is None
        if is_first:
            self._retention.kept_step = self.saved_step or 0
        if not self._retention.kept_step:
            return is_first, None
        good = self.folder.checkpoint(self._retention.kept_step)
        return is_first, good if good.exists() else self.resume.checkpoint or good

    def finish(self, state: Any) -> None:
        self._retention.finish(self.folder, state)

    # A save

    @contextmanager
    def one_save(self) -> Iterator[Save]:
        """A save that begins in here ends with the outermost such block, so after `on_save`."""
        if self._save:
            yield self._save
            return
        try:
            with ExitStack() as end:
                self._save = Save(end)
                yield self._save
        finally:
            self._save = None

    @contextmanager
    def saving(
        self, save: Save, state: Any, callbacks: list[Any], push: Callable[[str], None]
    ) -> Iterator[None]:
        """Around all that belongs to a checkpoint: a subclass's part, ours and the callbacks'."""
        step, folder = state.global_step, self.folder
        if save.step == step:
            yield
            return
        save.step = step
        target = folder.checkpoint(step)
        self._retention.before_save(folder, step, self.resume.checkpoint)
        with self.own_writes(state, callbacks, "on_save", self._overrides_saving, target):
            yield
        # A subclass may skip a save, and a callback may move it away.
        is_gone = folder.owns_disk and not target.is_dir()
        if self.saved_step == step and not folder.group.any(is_gone):
            self._retention.after_save(folder, state, step)
            if self._args.push_to_hub:
                push(str(target))

    @contextmanager
    def writing(self, state: Any, control: Any, record: ResumeRecord) -> Iterator[None]:
        """Within `saving`, around the Trainer's own part. `record` has what the trainer knows."""
        save = self._save
        assert save is not None
        folder, step = self.folder, state.global_step
        target = folder.checkpoint(step)
        best = state.best_global_step and folder.checkpoint(state.best_global_step)
        earlier = self._retention.earlier_runs
        if best and (best == target or (best.exists() and best.name not in earlier)):
            state.best_model_checkpoint = str(best)
        # A subclass may work the path out by itself, so for one it must be the real one.
        write = folder.in_place if self._saves_in_place else folder.staged
        with write(target, stock_layout.files_of_an_earlier_save) as place:
            with swapped(save, "place", place):
                yield
            if error := save.error:
                save.error = None
                raise error
            replace(
                self.resume.completed(record),
                kept_step=self._retention.kept_step,
                earlier_runs=earlier,
                position=self.progress.position(control) if self.progress else None,
            ).write(place, self._args.process_index)
        self.saved_step, self._last_used = step, folder
        self._retention.damaged_steps -= {step}

    @property
    def writing_to(self) -> Path | None:
        """Where the Trainer's own part of a checkpoint goes, while it is being written."""
        return self._save.place if self._save else None

    @contextmanager
    def saving_model(self, target: Path, in_place: bool) -> Iterator[Path]:
        """Yields where to write, so that `target` holds the old model or the new at any moment."""
        if self._save and self._save.place:
            try:
                with disk.write_errors_explained(target):
                    yield target
            except disk.WriteError as error:  # Raised later: the other ranks may wait at a barrier.
                self._save.error = error.__cause__
            return
        notices, rank = [], self._args.process_index
        with ExitStack() as stack:
            if not in_place:
                with disk.write_errors_explained(target):
                    target.mkdir(parents=True, exist_ok=True)
                if not (rank or (self._claimed and target.samefile(self._claimed.path))):
                    notices = stack.enter_context(disk.locked(target))
                target = stack.enter_context(staged_model(target, rank))
            yield target
        self._report_once(notices)  # Only now, or --gaudi_strict would cost the model.

    @property
    def saves_for_its_node(self) -> bool:
        """Whether this rank, though not the first, must write the model's weights."""
        owns_disk = not self._claimed or self._claimed.owns_disk
        return bool(self._args.process_index and self._args.should_save and owns_disk)

    @contextmanager
    def own_writes(
        self,
        state: Any,
        callbacks: list[Any],
        event: str,
        overridden: bool = False,
        new: Path | None = None,
    ) -> Iterator[None]:
        """What the job writes into checkpoints in here is no damage."""
        folder = self._claimed or self._last_used
        with ExitStack() as stack:
            if folder and (new or not (self._watches or self.saved_step is None)):
                stack.enter_context(swapped(self, "_watches", True))
                may_write = folder.group.any(overridden or own_code.listens(callbacks, event))
                if may_write and self._holds(folder, stack):
                    needed: set[Any] = {self.saved_step, *best_steps(folder, state)} - {None}
                    stack.enter_context(folder.edited(needed, new))
            yield

    def _holds(self, folder: Folder, stack: ExitStack) -> bool:
        """After a run, the folder may be gone, or another job's."""
        if self._claimed:
            return True
        with suppress(GaudiError, OSError):
            stack.enter_context(folder.claimed(lambda _: None))
            return True
        return False
