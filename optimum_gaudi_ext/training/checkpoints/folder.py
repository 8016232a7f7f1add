"""A folder of checkpoints, as all the ranks of a job use it together."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from optimum_gaudi_ext.parallel.hosts import Hosts
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.saving import portable_pickles
from optimum_gaudi_ext.training.checkpoints import disk, manifest


@dataclass(frozen=True)
class Fault:
    cause: str
    unfinished: bool = False  # Its save never ended, so nothing in it was lost.


Inspection = Callable[[Path], Fault | None]  # Of a checkpoint that has no manifest.


@dataclass(frozen=True)
class Choice:
    checkpoint: Path | None
    passed_over: frozenset[int]
    notices: list[str]


class Folder:
    """One rank per disk, its keeper, checks, renames and deletes. Every rank calls each method."""

    def __init__(self, path: Path, hosts: Hosts, prefix: str = "checkpoint-") -> None:
        self.path, self.hosts, self._prefix = path, hosts, prefix
        with hosts.together(), disk.write_errors_explained(path):
            path.mkdir(parents=True, exist_ok=True)
        self.is_keeper = hosts.size == 1 or self._is_first_on_its_disk()

    def _is_first_on_its_disk(self) -> bool:
        job = self.hosts.gather(uuid.uuid4().hex)[0]
        marks = [self.path / f"{disk.PARTIAL}{job}-{rank}" for rank in range(self.hosts.rank + 1)]
        try:
            with self.hosts.together(), disk.write_errors_explained(self.path):
                marks[-1].touch()
            with self.hosts.together():
                return not any(mark.exists() for mark in marks[:-1])
        finally:
            marks[-1].unlink(missing_ok=True)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out, and clear what a dead one left."""
        with contextlib.ExitStack() as stack:
            with self.hosts.together():
                if self.is_keeper:
                    stack.enter_context(disk.locked(self.path))
                    disk.clear_debris(self.path)
            yield

    def checkpoint(self, number: int) -> Path:
        return self.path / f"{self._prefix}{number}"

    def numbers(self) -> list[int]:
        """Of the checkpoints on this rank's disk, oldest first."""
        pattern = re.compile(rf"{self._prefix}(0|[1-9]\d*)")
        matches = (pattern.fullmatch(path.name) for path in self.path.iterdir() if path.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    @contextlib.contextmanager
    def staged(self, target: Path, outdated: Callable[[Path], list[str]]) -> Iterator[Path]:
        """Yields where to write. That becomes `target` once it is on every rank's disk, whole."""
        staging = self.path / f"{disk.PARTIAL}save-{target.name}"
        staged = staging / target.name
        try:
            with self._step(target):
                if self.is_keeper:
                    shutil.rmtree(staging, ignore_errors=True)
                    staged.mkdir(parents=True)
            with self._step(target), portable_pickles():
                yield staged
            with self._step(target):
                if self.is_keeper:
                    manifest.seal(staged)
            with self._step(target):
                if self.is_keeper:
                    disk.settle(target)
                    disk.publish(staged, target, outdated(target))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self.hosts.any(False)  # Or a slow rank could remove the next save's staging folder.

    @contextlib.contextmanager
    def _step(self, target: Path) -> Iterator[None]:
        with self.hosts.together(), disk.write_errors_explained(target):
            yield

    def rotate(self, limit: int | None, kept: Collection[int], stale: Collection[int] = ()) -> None:
        """Delete down to `limit`: the stale ones, then the oldest, but none of `kept`."""
        with self.hosts.together():
            if self.is_keeper and limit and limit > 0:
                present = self.numbers()
                spare = sorted(set(present) - set(kept), key=lambda n: (n not in stale, n))
                for number in spare[: max(len(present) - limit, 0)]:
                    disk.delete(self.checkpoint(number))

    def newest_whole(self, inspect: Inspection) -> Choice:
        numbers = {number for seen in self.hosts.gather(self.numbers()) for number in seen}
        passed_over: dict[int, Fault] = {}
        found = None
        for number in sorted(numbers, reverse=True):
            fault = find_fault(self.checkpoint(number), inspect, self.hosts, self.is_keeper)
            if fault is None:
                found = self.checkpoint(number)
                break
            passed_over[number] = fault
        if not found and not all(fault.unfinished for fault in passed_over.values()):
            causes = "".join(f"\n  {fault.cause}" for fault in passed_over.values())
            raise GaudiError(
                f"Every checkpoint in {self.path} is damaged:{causes}\nRestore one from a copy, "
                "or move them away to start from zero."
            )
        said = [f"A checkpoint is passed over: {fault.cause}." for fault in passed_over.values()]
        if not found:
            said.append(f"{self.path} holds no finished checkpoint: starting from zero.")
        elif said:
            said.append(f"Resuming from {found}.")
        return Choice(found, frozenset(passed_over), [" ".join(said)] if said else [])


def find_fault(
    checkpoint: Path, inspect: Inspection, hosts: Hosts, checks: bool, skipped: tuple[str, ...] = ()
) -> Fault | None:
    """The same answer on every rank. Those for which `checks` is true read the files."""
    fault = None
    with hosts.together():
        if not checkpoint.is_dir():
            fault = Fault(f"there is no folder {checkpoint}")
        elif checks and manifest.is_ours(checkpoint):
            damage = manifest.find_damage(checkpoint, skipped)
            fault = Fault(damage) if damage else None
        elif checks:
            fault = inspect(checkpoint)
    return next(filter(None, hosts.gather(fault)), None)


def require_whole(checkpoint: Path, inspect: Inspection, hosts: Hosts, checks: bool) -> None:
    if fault := find_fault(checkpoint, inspect, hosts, checks):
        raise GaudiError(
            f"{checkpoint} is no whole checkpoint: {fault.cause}. Name another, or restore it "
            "from a copy."
        )
