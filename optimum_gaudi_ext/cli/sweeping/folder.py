"""The output folder of a sweep: what is where, and who may write to it."""

import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError

SECONDS_FOR_LOCK = 5.0  # The trials of a sweep that was just killed hold it until they are gone.


class SweepFolder:
    def __init__(self, path: Path, lock: int) -> None:
        self.path, self.lock = path, lock
        self.database = path / "study.db"
        self.best, self.plot = path / "best.json", path / "sweep.png"
        self._marker = path / ".sweep-id"

    def trial(self, number: int) -> Path:
        return self.path / f"trial-{number}"

    def log(self, number: int) -> Path:
        return self.path / f"trial-{number}.log"

    def study_id(self) -> str | None:
        """That of the study whose trials are here. We write over nobody else's files."""
        if self._marker.exists():
            return self._marker.read_text().strip()
        found = [*self.path.glob("trial-*"), *filter(os.path.lexists, (self.best, self.plot))]
        if found and not self._marker.exists():  # Another worker may have just started.
            raise GaudiError(f"{found[0]} is not from a sweep. Name another --output_dir.")
        return None

    def belongs_to(self, study_id: str) -> None:
        with replacing(self._marker) as partial:
            partial.write_text(f"{study_id}\n")

    def clear(self, number: int) -> None:
        """An interrupted trial starts anew."""
        if self.trial(number).exists():
            shutil.rmtree(self.trial(number))
        self.trial(number).mkdir()

    def write_best(self, best: dict[str, object]) -> None:
        with replacing(self.best) as partial:
            partial.write_text(json.dumps(best, indent=2) + "\n")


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the yielded file, and `path` is never seen half-written."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
