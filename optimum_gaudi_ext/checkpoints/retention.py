"""Which of a folder's checkpoints a trainer may replace or delete, and which it must keep."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.checkpoints import earlier_runs, inputs, manifest, stock_layout
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Fault, Folder, find_fault
from optimum_gaudi_ext.planning.messages import GaudiError, report

_EARLIER_RUN = (
    "{} is from an earlier run, and get_last_checkpoint would take it over this run's. It is kept "
    "unless this run saves at the same step. Move it away, or name another output folder."
)
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "gaudi_resume_", "train")


class Retention:
    """For one run, and the saves that follow it. Every rank calls each method."""

    def __init__(self, args: Any, damaged_steps: frozenset[int] = frozenset()) -> None:
        self._args, self.damaged_steps = args, damaged_steps
        self.kept_step: int | None = None  # The last one before a NaN.
        self._start: Start | None = None  # We never rotate earlier runs' checkpoints away.
        self._left_behind: list[int] = []  # Those that were the last run's until this one.
        self._inputs: set[Path] = set()  # Those that the job was loaded from.

    @property
    def earlier_runs(self) -> dict[str, str]:
        return self._start.earlier if self._start else {}

    def note_start(self, folder: Folder, start: Start, sources: Iterable[str] = ()) -> None:
        """`sources` name what the job was loaded from."""
        before, present = Start(), folder.checkpoints()
        self._inputs = {path for one in sources for path in inputs.holders(one, present)}
        with folder.group.together(), suppress(GaudiError):
            before = earlier_runs.last_start(folder.path, present)
        new = start.earlier.keys() - before.earlier.keys()
        self._left_behind = [n for n in folder.numbers() if folder.checkpoint(n).name in new]
        self._start = start
        folder.note_start(start)

    def check_saves(self, folder: Folder, state: Any, interval: int, resumed: Path | None) -> None:
        """Against what the folder holds, before any work."""
        step, last = state.global_step, state.max_steps
        self._refuse_to_replace(
            folder, lambda n: step < n <= last and (n == last or not n % interval), resumed
        )
        later = [n for n in self._left_behind if n > min(interval, last) and not step]
        said = [_EARLIER_RUN.format(folder.checkpoint(later[-1]))] if later else []
        report(next(filter(None, folder.group.gather(said)), []), self._args.gaudi_strict)

    def before_save(self, folder: Folder, step: int, resumed: Path | None) -> None:
        self._refuse_to_replace(folder, lambda number: number == step, resumed)
        if self._start is None:  # No run was started, so this save is one.
            self.note_start(folder, folder.new_start(None))

    def after_save(self, folder: Folder, state: Any, step: int) -> None:
        self._start = folder.note_save(self._start or Start())
        self._rotate(folder, state, step)

    def finish(self, folder: Folder, state: Any) -> None:
        """The Trainer would load the best checkpoint unchecked, and delete the others in place."""
        if cause := self.why_the_best_cannot_load(folder, state):
            raise GaudiError(
                f"{cause} Restore it, or resume without --load_best_model_at_end. "
                + manifest.IF_ON_PURPOSE
            )
        best, limit = state.best_model_checkpoint, self._args.save_total_limit
        number = folder.number_of(Path(best)) if best else None
        if number is not None and limit == 1 and not _fault_of_the_best(folder, state):
            self._rotate(folder, state, number)

    def why_the_best_cannot_load(self, folder: Folder, state: Any) -> str | None:
        loads = self._args.load_best_model_at_end
        fault = loads and _fault_of_the_best(folder, state, _NOT_WEIGHTS)
        return f"The best model can't be loaded at the end: {fault.cause}." if fault else None

    def _refuse_to_replace(
        self, folder: Folder, saves_at: Callable[[int], bool], resumed: Path | None
    ) -> None:
        with folder.group.together():
            for path in sorted(self._inputs - {resumed}):
                if (number := folder.number_of(path)) is not None and saves_at(number):
                    raise GaudiError(
                        f"This job was loaded from {path}, and would write over it at step "
                        f"{number}. Name another output_dir, or move that checkpoint away."
                    )

    def _rotate(self, folder: Folder, state: Any, newest: int) -> None:
        kept = {newest, self.kept_step or newest, *best_steps(folder, state)}
        others = earlier_runs.still_there(folder.path, self.earlier_runs) | self._inputs
        folder.rotate(self._args.save_total_limit, kept, self.damaged_steps, others)


def best_steps(folder: Folder, state: Any) -> Collection[Any]:
    """A callback may name the best checkpoint by its path alone."""
    named = folder.number_of(Path(state.best_model_checkpoint or ""))
    return {state.best_global_step, named} - {None}


def _fault_of_the_best(folder: Folder, state: Any, skipped: tuple[str, ...] = ()) -> Fault | None:
    if not (best := state.best_model_checkpoint):
        return None
    inspect = stock_layout.inspect_trainers
    fault = find_fault(Path(best), inspect, folder.group, folder.owns_disk, skipped)
    return None if fault and fault.usable else fault
