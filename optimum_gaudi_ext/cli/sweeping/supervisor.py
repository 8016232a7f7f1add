"""Runs one trial, and kills all that it started when it ends or when standard input closes.

Standard input is a pipe from the sweep, so it closes however the sweep dies. A process group would
not do: launchers such as torchrun put each rank in a new session.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from optimum_gaudi_ext.planning.secrets import hide

_KILL_WITH_PARENT, _ADOPT_ORPHANS = 1, 36  # PR_SET_PDEATHSIG and PR_SET_CHILD_SUBREAPER.


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap() -> dict[int, int]:
    """The exit status, as a shell gives it, of each child that has ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(child[1])
            ended[child[0]] = status if status >= 0 else 128 - status
    return ended


def hide_secrets(log: Path, command: list[str]) -> None:
    """Scripts print their flags. The log of another machine's trial may not be here."""
    printed = log.read_text(errors="surrogateescape") if log.exists() else ""
    if (hidden := hide(printed, command)) != printed:
        log.write_text(hidden, errors="surrogateescape")


def supervise(log: Path, command: list[str]) -> int:
    _prctl(_ADOPT_ORPHANS, 1)
    # A scheduler signals every process of a job. The sweep decides what that means.
    signal.signal(signal.SIGTERM, lambda *_: None)
    trial = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: _prctl(_KILL_WITH_PARENT, signal.SIGKILL),
    )
    try:
        while not select.select([sys.stdin], [], [], 0.05)[0]:
            if (status := _reap().get(trial.pid)) is not None:
                return status
        return 128 + signal.SIGKILL
    finally:
        while left := psutil.Process().children(recursive=True):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.01)
            _reap()
        hide_secrets(log, command)


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1]), sys.argv[2:]))
