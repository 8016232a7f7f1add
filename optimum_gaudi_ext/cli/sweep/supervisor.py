"""Runs one trial, and kills all that it started when it ends or when standard input closes.

What the trial prints comes through a pipe, and goes to standard output without its secrets.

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

import psutil  # type: ignore[import-untyped]

from optimum_gaudi_ext.cli.sweep.log import Log, secrets_of

_KILL_WITH_PARENT, _ADOPT_ORPHANS = 1, 36  # PR_SET_PDEATHSIG and PR_SET_CHILD_SUBREAPER.
_BLOCK_BYTES = 2**16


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


def _copy(pipe: int, log: Log) -> bool:
    """Whether there was anything. It never waits, since a stranger may hold the pipe open."""
    with contextlib.suppress(BlockingIOError):
        log.write(block := os.read(pipe, _BLOCK_BYTES))
        return bool(block)
    return False


def supervise(command: list[str]) -> int:
    log, (pipe, trials_end) = Log(sys.stdout.buffer, secrets_of(command)), os.pipe()
    os.set_blocking(pipe, False)
    _prctl(_ADOPT_ORPHANS, 1)
    # A scheduler signals every process of a job. The sweep decides what that means.
    signal.signal(signal.SIGTERM, lambda *_: None)
    trial = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=trials_end,
        stderr=trials_end,
        preexec_fn=lambda: _prctl(_KILL_WITH_PARENT, signal.SIGKILL),
    )
    try:
        while sys.stdin not in select.select([sys.stdin, pipe], [], [], 0.05)[0]:
            _copy(pipe, log)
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
        while _copy(pipe, log):
            pass
        log.close()


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
