"""The output folder of a sweep: what is where, and who may write to it."""

import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.files import write_atomically

SECONDS_FOR_LOCK = 5.0  # The trials of a sweep that was just killed hold it until they are gone.


class SweepFolder:
    def __init__(self, path: Path, lock: int) -> None:
        self.path, self.lock = path, lock
        self.best, self.plot = path / "best.json", path / "sweep.png"
        self._marker = path / ".sweep-id"
        found = [*path.glob("trial-*"), *filter(os.path.lexists, (self.best, self.plot))]
        if found and not self._marker.exists():
            raise GaudiError(f"{found[0]} is not from a sweep. Name another --output_dir.")

    def claim_for(self, study_id: str) -> None:
        """We write over no other study's files."""
        if self._marker.exists() and self._marker.read_text().strip() != study_id:
            raise GaudiError(
                f"{self.path} holds the trials of another study. Give the --storage and "
                "--study_name that it was made with, or name another --output_dir."
            )
        write_atomically(self._marker, f"{study_id}\n".encode())

    def make_room_for(self, number: int) -> tuple[Path, Path]:
        """A trial's empty output folder, and its log."""
        output_dir = self.path / f"trial-{number}"
        if os.path.lexists(output_dir):  # The study has no such trial, so it is not ours to delete.
            names = (output_dir.with_suffix(f".old-{n}") for n in itertools.count(1))
            output_dir.rename(next(name for name in names if not os.path.lexists(name)))
        output_dir.mkdir()
        return output_dir, output_dir.with_suffix(".log")


@contextmanager
def locked_folder(path: Path, shared: bool) -> Iterator[SweepFolder]:
    """Workers of one study on a database server may share a folder."""
    path.mkdir(parents=True, exist_ok=True)
    with (path / ".sweep-lock").open("a+") as lock:
        deadline = time.monotonic() + SECONDS_FOR_LOCK
        while True:
            try:
                fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise GaudiError(
                        f"Another sweep is running in {path}. Wait for it, or name another "
                        "--output_dir. --parallel runs more trials at once."
                    ) from None
                time.sleep(0.05)
        yield SweepFolder(path, lock.fileno())
