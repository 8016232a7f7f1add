"""A trainer's checkpoints: each counts only once it is whole, with what the job adds to it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.checkpoints import (
    disk,
    earlier_runs,
    inputs,
    manifest,
    own_code,
    stock_layout,
)
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Fault, Folder, find_fault
from optimum_gaudi_ext.checkpoints.model_files import staged_model
from optimum_gaudi_ext.checkpoints.place import Place
from optimum_gaudi_ext.checkpoints.progress import Progress, Restorable
from optimum_gaudi_ext.checkpoints.record import ResumeRecord
from optimum_gaudi_ext.checkpoints.resume import Resume
from optimum_gaudi_ext.checkpoints.workers import Workers, catch_up
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime.attributes import swapped

_EARLIER_RUN = (
    "{} is from an earlier run, and get_last_checkpoint would take it over this run's. It is kept "
    "unless this run saves at the same step. Move it away, or name another output folder."
)
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "gaudi_resume_", "train")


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
        self._kept_step: int | None = None  # The last one before a NaN.
        self._damaged_steps: frozenset[int] = frozenset()
        self._start: Start | None = None  # We never rotate earlier runs' checkpoints away.
        self._left_behind: list[int] = []  # Those that were the last run's until this one.
        self._inputs: set[Path] = set()  # Those that the job was loaded from.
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
        self.saved_step = self._last_used = self._kept_step = None
        self.resume = resume = Resume(args)
        self._damaged_steps = resume.choose(folder, asked) if asked else frozenset()
        start = resume.start or folder.new_start(resume.checkpoint)
        sources = {
            *inputs.sources_of(handler.model, handler.processing_class, *models),
            *start.origin,
        }
        sources |= {one for one in (args.deepspeed, args.gaudi_config_name) if isinstance(one, str)}
        present = folder.checkpoints()
        self._inputs = {path for one in sources for path in inputs.holders(one, present)}
        self._workers.set_needed(True)
        try:
            with (
                folder.restored_if_refused(lambda: self.progress is not None),
                swapped(self, "is_running", True),
            ):
                self._note_start(start)
                yield str(resume.checkpoint) if resume.checkpoint else None
        finally:
            self._workers.set_needed(False)
            handler.pop_callback(Progress)
            self.resume, self.progress = Resume(args), None

    def _note_start(self, start: Start) -> None:
        folder, before = self.folder, Start()
        with folder.group.together(), suppress(GaudiError):
            before = earlier_runs.last_start(folder.path, folder.checkpoints())
        new = start.earlier.keys() - before.earlier.keys()
        self._left_behind = [n for n in folder.numbers() if folder.checkpoint(n).name in new]
        self._start = start
        folder.note_start(start)

    def begin(self, state: Any, by_step: Place, handler: Any, parts: Restorable) -> Place:
        """Once the Trainer has made or loaded its state. Returns where the loop is to start."""
        resume = self.resume
        self._kept_step = resume.record.kept_step if resume.record else None
        if resume.checkpoint:
            self.saved_step, self._last_used = state.global_step, self.folder
            if cause := self._why_the_best_cannot_load(state):
                self._report([f"{cause} Unless a better one follows, that is an error."])
        if interval := resume.save_interval(state):
            self._check_saves(state.global_step, interval, state.max_steps)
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
        is_first = self._kept_step is None
        if is_first:
            self._kept_step = self.saved_step or 0
        if not self._kept_step:
            return is_first, None
        good = self.folder.checkpoint(self._kept_step)
        return is_first, good if good.exists() else self.resume.checkpoint or good

    def finish(self, state: Any) -> None:
        """The Trainer would load the best checkpoint unchecked, and delete the others in place."""
        if cause := self._why_the_best_cannot_load(state):
            raise GaudiError(
                f"{cause} Restore it, or resume without --load_best_model_at_end. "
                + manifest.IF_ON_PURPOSE
            )
        best, limit = state.best_model_checkpoint, self._args.save_total_limit
        number = self.folder.number_of(Path(best)) if best else None
        if number is not None and limit == 1 and not self._fault_of_the_best(state):
            self._rotate(state, number)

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
        self._refuse_to_replace(lambda number: number == step)
        if self._start is None:  # No run was started, so this save is one.
            self._note_start(folder.new_start(None))
        with self.own_writes(state, callbacks, "on_save", self._overrides_saving, target):
            yield
        # A subclass may skip a save, and a callback may move it away.
        is_gone = folder.owns_disk and not target.is_dir()
        if self.saved_step == step and not folder.group.any(is_gone):
            self._start = folder.note_save(self._start or Start())
            self._rotate(state, step)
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
        if best and (best == target or (best.exists() and best.name not in self._earlier_runs)):
            state.best_model_checkpoint = str(best)
        # A subclass may work the path out by itself, so for one it must be the real one.
        write = folder.in_place if self._saves_in_place else folder.staged
        with write(target, stock_layout.files_of_an_earlier_save) as place:
            with swapped(save, "place", place):
                yield
            if error := save.error:
                save.error = None
                raise error
            batching = self.resume.batching
            replace(
                record,
                kept_step=self._kept_step,
                earlier_runs=self._earlier_runs,
                batch_rows=batching.batch_rows if batching else None,
                one_reader=batching.one_reader if batching else None,
                position=self.progress.position(control) if self.progress else None,
            ).write(place, self._args.process_index)
        self.saved_step, self._last_used = step, folder
        self._damaged_steps -= {step}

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
                    needed: set[Any] = {self.saved_step, *_best_steps(folder, state)} - {None}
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

    @property
    def _earlier_runs(self) -> dict[str, str]:
        return self._start.earlier if self._start else {}

    def _check_saves(self, step: int, interval: int, last: int) -> None:
        """Against what the folder holds, before any work."""
        self._refuse_to_replace(lambda n: step < n <= last and (n == last or not n % interval))
        later = [n for n in self._left_behind if n > min(interval, last) and not step]
        said = [_EARLIER_RUN.format(self.folder.checkpoint(later[-1]))] if later else []
        self._report(next(filter(None, self.folder.group.gather(said)), []))

    def _refuse_to_replace(self, saves_at: Callable[[int], bool]) -> None:
        with self.folder.group.together():
            for path in sorted(self._inputs - {self.resume.checkpoint}):
                if (number := self.folder.number_of(path)) is not None and saves_at(number):
                    raise GaudiError(
                        f"This job was loaded from {path}, and would write over it at step "
                        f"{number}. Name another output_dir, or move that checkpoint away."
                    )

    def _rotate(self, state: Any, newest: int) -> None:
        kept = {newest, self._kept_step or newest, *_best_steps(self.folder, state)}
        others = earlier_runs.still_there(self.folder.path, self._earlier_runs) | self._inputs
        self.folder.rotate(self._args.save_total_limit, kept, self._damaged_steps, others)

    def _fault_of_the_best(self, state: Any, skipped: tuple[str, ...] = ()) -> Fault | None:
        if not (best := state.best_model_checkpoint):
            return None
        inspect, folder = stock_layout.inspect_trainers, self.folder
        fault = find_fault(Path(best), inspect, folder.group, folder.owns_disk, skipped)
        return None if fault and fault.usable else fault

    def _why_the_best_cannot_load(self, state: Any) -> str | None:
        fault = self._args.load_best_model_at_end and self._fault_of_the_best(state, _NOT_WEIGHTS)
        return f"The best model can't be loaded at the end: {fault.cause}." if fault else None

    def _report(self, notices: list[str]) -> None:
        report(notices, self._args.gaudi_strict)


def _best_steps(folder: Folder, state: Any) -> Collection[Any]:
    """A callback may name the best checkpoint by its path alone."""
    named = folder.number_of(Path(state.best_model_checkpoint or ""))
    return {state.best_global_step, named} - {None}
