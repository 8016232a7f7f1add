"""Runs a program that may hang or crash."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it ran out of time.
    output: str

    def ending(self) -> str:
        if self.status is None:
            return "did not answer in time"
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"ended with status {self.status}"

    def last_lines(self) -> str:
        return "".join(f"\n{line}" for line in self.output.strip().splitlines()[-6:])


def _file_in_memory() -> IO[bytes]:
    """What a library prints may quote a secret."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("gaudi-doctor"), "w+b")
    return tempfile.TemporaryFile()


def run(command: list[str], timeout: float, env: Mapping[str, str] | None = None) -> Outcome:
    # A file, since a pipe stays open for as long as any grandchild lives.
    with _file_in_memory() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(126, str(error))
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)  # One that is stuck in the driver does not die.
        output.seek(0)
        return Outcome(status, output.read().decode(errors="replace"))
