"""A folder of checkpoints, as all the ranks of a job use it together."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from optimum_gaudi_ext.checkpoints import disk, earlier_runs, edits, manifest
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.saving import portable_pickles


@dataclass(frozen=True)
class Fault:
    cause: str
    unfinished: bool = False  # Its save never ended, so nothing in it was lost.
    usable: bool = False  # It is whole, but for what the job's callbacks were writing.


Inspection = Callable[[Path], Fault | None]  # Of a checkpoint that has no manifest.
Listing = Callable[[Path], list[str]]  # Of the files that an earlier save left in a folder.


@dataclass(frozen=True)
class ChosenCheckpoint:
    checkpoint: Path | None
    passed_over: frozenset[int]
    notices: list[str]
    start: Start  # Of the run that it belongs to.


class Folder:
    """One rank per disk, its owner, checks, renames and deletes. Every rank calls each method."""

    _edits: edits.Edits | None = None  # On the disk's owner, while the job's own code may write.

    def __init__(self, path: Path, group: CpuGroup, prefix: str = "checkpoint-") -> None:
        self.path, self.group, self._prefix = path, group, prefix
        with group.together(), disk.write_errors_explained(path):
            path.mkdir(parents=True, exist_ok=True)
        self.owns_disk = group.size == 1 or self._is_first_on_its_disk()

    def _is_first_on_its_disk(self) -> bool:
        job = self.group.gather(uuid.uuid4().hex)[0]
        marks = [self.path / f"{disk.PARTIAL}{job}-{rank}" for rank in range(self.group.rank + 1)]
        try:
            with self.group.together(), disk.write_errors_explained(self.path):
                marks[-1].touch()
            with self.group.together():
                return not any(mark.exists() for mark in marks[:-1])
        finally:
            marks[-1].unlink(missing_ok=True)

    @contextlib.contextmanager
    def claimed(self, report: Callable[[list[str]], None]) -> Iterator[None]:
        """Keep other jobs out, and clear what a dead one left."""
        with contextlib.ExitStack() as stack:
            notices = []
            with self.group.together():
                if self.owns_disk:
                    notices = stack.enter_context(disk.locked(self.path))
                    disk.remove_unfinished_saves(self.path)
                    edits.undo(self.path)
            report(next(filter(None, self.group.gather(notices)), []))
            yield

    def checkpoint(self, number: int) -> Path:
        return self.path / f"{self._prefix}{number}"

    def number_of(self, checkpoint: Path) -> int | None:
        """None unless it is one of this folder's."""
        match = re.fullmatch(rf"{self._prefix}(0|[1-9]\d*)", checkpoint.name)
        is_here = match and checkpoint.parent.resolve() == self.path.resolve()
        return int(match[1]) if match and is_here else None

    def numbers(self) -> list[int]:
        """Of the checkpoints on this rank's disk, oldest first."""
        found = (self.number_of(path) for path in self.path.iterdir() if path.is_dir())
        return sorted(number for number in found if number is not None)

    def checkpoints(self) -> list[Path]:
        return list(map(self.checkpoint, self.numbers()))

    def new_start(self, origin: Path | None) -> Start:
        """Of a run from `origin`, or else from zero."""
        with self.group.together():
            return earlier_runs.new_start(self.path, self.checkpoints(), origin)

    def note_start(self, start: Start) -> None:
        with self._step(self.path):
            if self.owns_disk:
                earlier_runs.write(self.path, start)

    def note_save(self, start: Start) -> Start:
        """The run has a checkpoint of its own now, which may have replaced an earlier run's."""
        start = Start(earlier_runs.note(earlier_runs.still_there(self.path, start.earlier)))
        self.note_start(start)
        return start

    @contextlib.contextmanager
    def restored_if_refused(self, began: Callable[[], bool], *names: str) -> Iterator[None]:
        """A run that is refused before it `began` has not started, so its notes are taken back."""
        files = [self.path / name for name in (*names, earlier_runs.FILE) if self.owns_disk]
        before = {file: disk.read_file(file) for file in files}
        try:
            yield
        except GaudiError:
            with contextlib.suppress(OSError):
                for file in () if began() else files:
                    disk.replace_file(file, before[file])
            raise

    @contextlib.contextmanager
    def staged(self, target: Path, outdated: Listing, adopts: bool = True) -> Iterator[Path]:
        """Yields where to write. That becomes `target` once it is on every rank's disk, whole.

        If it `adopts`, the files that lie in `target` already are part of it.
        """
        staging = self.path / f"{disk.PARTIAL}save-{target.name}"
        staged = staging / target.name
        try:
            with self._step(target):
                if self.owns_disk:
                    shutil.rmtree(staging, ignore_errors=True)
                    staged.mkdir(parents=True)
            with self._step(target), portable_pickles():
                yield staged
            with self._step(target):
                if self.owns_disk:
                    disk.resolve_links(target)
                    present = set(manifest.present_files(target) if adopts else ())
                    added = present - {*outdated(target), *disk.files_in(staged)}
                    manifest.write(staged, {name: target / name for name in added})
            with self._step(target):
                if self.owns_disk:
                    disk.publish(staged, target, outdated(target))
                    self._note_new(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self.group.any(False)  # Or a slow rank could remove the next save's staging folder.

    @contextlib.contextmanager
    def in_place(self, target: Path, outdated: Listing) -> Iterator[Path]:
        """Writes under the final name. Only within `edited`, which marks what a kill leaves."""
        with self._step(target):
            if self.owns_disk:
                self._note_new(target)
                target.mkdir(exist_ok=True)
                disk.resolve_links(target)
                for name in (*outdated(target), manifest.NAME):
                    (target / name).unlink(missing_ok=True)
            added = manifest.present_files(target) if self.owns_disk else []
        try:
            with self._step(target), portable_pickles():
                yield target
        except disk.WriteError:
            if self.owns_disk:
                for name in set(disk.files_in(target)) - set(added):
                    (target / name).unlink(missing_ok=True)
            raise
        with self._step(target):
            if self.owns_disk:
                kept = {name: target / name for name in added if (target / name).is_file()}
                manifest.write(target, kept)
                disk.sync_folders(target)
                disk.sync(self.path)
                self._note_new(target)

    def _note_new(self, checkpoint: Path) -> None:
        if self._edits:
            self._edits.note_new(checkpoint)

    @contextlib.contextmanager
    def edited(self, needed: Collection[int], new: Path | None) -> Iterator[None]:
        """What is written into checkpoints in here is part of them, if the block ends well."""
        outer = self._edits  # A callback may save.
        paths = {*map(self.checkpoint, needed), *([new] if new else [])}
        try:
            with self._step(new or self.path):
                self._switch_edits(paths, new)
            with self.group.together():
                yield
            with self._step(new or self.path):
                self._switch_edits(paths if outer else None, None)
        except BaseException:
            self._edits = None
            if self.owns_disk:
                with contextlib.suppress(OSError):  # Then the next run does it.
                    edits.undo(self.path)
            raise

    def _switch_edits(self, needed: set[Path] | None, new: Path | None) -> None:
        if self._edits:
            self._edits.adopt()
        self._edits = None
        if self.owns_disk and needed is not None:
            self._edits = edits.Edits(self.path, self.checkpoints(), needed, new)

    @contextlib.contextmanager
    def _step(self, target: Path) -> Iterator[None]:
        with self.group.together(), disk.write_errors_explained(target):
            yield

    def rotate(
        self,
        limit: int | None,
        kept: Collection[int],
        stale: Collection[int] = (),
        others: Collection[Path] = (),
    ) -> None:
        """Delete down to `limit`: the stale ones, then the oldest, but none of `kept`.

        Those of `others` are neither counted nor deleted.
        """
        with self.group.together():
            if self.owns_disk and limit and limit > 0:
                present = [n for n in self.numbers() if self.checkpoint(n) not in others]
                spare = sorted(set(present) - set(kept), key=lambda n: (n not in stale, n))
                for number in spare[: max(len(present) - limit, 0)]:
                    disk.delete(self.checkpoint(number))

    def newest_intact(self, inspect: Inspection) -> ChosenCheckpoint:
        """Of the run that started last."""
        with self.group.together():
            start = earlier_runs.last_start(self.path, self.checkpoints())
        numbers: set[int] = set().union(*self.group.gather(self.numbers()))
        earlier: set[str] = set().union(*self.group.gather(set(start.earlier)))
        numbers = {number for number in numbers if self.checkpoint(number).name not in earlier}
        passed_over: dict[int, Fault] = {}
        found = None
        for number in sorted(numbers, reverse=True):
            fault = find_fault(self.checkpoint(number), inspect, self.group, self.owns_disk)
            if fault is None:
                found = self.checkpoint(number)
                break
            passed_over[number] = fault
        said = []
        if not found and (usable := [n for n, fault in passed_over.items() if fault.usable]):
            found = self.checkpoint(usable[0])
            said.append(f"{passed_over.pop(usable[0]).cause}, and there is no other.")
        if not found and not all(fault.unfinished for fault in passed_over.values()):
            causes = "".join(f"\n  {fault.cause}" for fault in passed_over.values())
            raise GaudiError(
                f"Every checkpoint in {self.path} is damaged:{causes}\nRestore one from a copy, "
                f"or move them away to start from zero. {manifest.IF_ON_PURPOSE}"
            )
        said += [f"A checkpoint is passed over: {fault.cause}." for fault in passed_over.values()]
        if not found and (found := self._origin(start)):
            said += require_whole(found, inspect, self.group, self.owns_disk)
        if not found:
            whose = " of the run that started last, only earlier runs'" if earlier else ""
            said.append(f"{self.path} holds no finished checkpoint{whose}: starting from zero.")
        elif said:
            said.append(f"Resuming from {found}.")
        if not all(fault.unfinished for fault in passed_over.values()):
            said.append(manifest.IF_ON_PURPOSE)
        notices = [" ".join(said)] if said else []
        return ChosenCheckpoint(found, frozenset(passed_over), notices, start)

    def _origin(self, start: Start) -> Path | None:
        with self.group.together():
            origin = start.checked_origin()
        return self.group.gather(origin)[0]


def find_fault(
    checkpoint: Path,
    inspect: Inspection,
    group: CpuGroup,
    checks: bool,
    skipped: tuple[str, ...] = (),
) -> Fault | None:
    """The same answer on every rank. Those for which `checks` is true read the files."""
    fault = None
    with group.together():
        if not checkpoint.is_dir():
            fault = Fault(f"there is no folder {checkpoint}")
        elif checks and manifest.is_ours(checkpoint):
            damage = manifest.find_damage(checkpoint, skipped)
            fault = Fault(damage) if damage else None
            if (checkpoint / manifest.UNFINISHED).exists():
                cause = damage or "it may lack what the job's own code was writing"
                fault = Fault(f"{checkpoint} was never finished: {cause}", True, not damage)
        elif checks:
            fault = inspect(checkpoint)
    return min(filter(None, group.gather(fault)), key=lambda fault: fault.usable, default=None)


def require_whole(
    checkpoint: Path, inspect: Inspection, group: CpuGroup, checks: bool
) -> list[str]:
    """Returns what to tell the user."""
    fault = find_fault(checkpoint, inspect, group, checks)
    if fault and not fault.usable:
        way_out = f" {manifest.IF_ON_PURPOSE}" if manifest.is_ours(checkpoint) else ""
        raise GaudiError(
            f"{checkpoint} is not intact: {fault.cause}. Name another, or restore it "
            f"from a copy.{way_out}"
        )
    return [f"{fault.cause}."] if fault else []
