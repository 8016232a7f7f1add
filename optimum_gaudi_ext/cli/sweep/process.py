"""The process of one trial."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from optimum_gaudi_ext.integrations.trial_reports import FILE_VARIABLE, RANK_VARIABLES, Reports

# A launcher may have started the sweep, but a trial is no rank of its job.
_LAUNCHER_VARIABLES = (
    *RANK_VARIABLES,
    *("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


class TrialProcess:
    def __init__(self, command: list[str], log: Path, variables: Mapping[str, str], lock: int):
        """`lock` is a file descriptor that stays open until the trial's last process is gone."""
        self.log = log
        reports = log.with_suffix(".jsonl").absolute()
        self.reports = Reports(reports)
        inherited = {k: v for k, v in os.environ.items() if k not in _LAUNCHER_VARIABLES}
        ours = {FILE_VARIABLE: str(reports), "PYTHONUNBUFFERED": "1"}
        with log.open("wb") as output:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.supervisor", *command],
                env={**inherited, **variables, **ours},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[lock],
                start_new_session=True,  # Ctrl-C is for the sweep alone.
            )

    def is_running(self) -> bool:
        return self._supervisor.poll() is None

    def kill(self) -> None:
        """No SIGTERM first: a trainer would answer it with a checkpoint that nobody reads."""
        assert self._supervisor.stdin
        self._supervisor.stdin.close()

    def close(self) -> None:
        """Wait until none of its processes is left."""
        self.kill()
        self._supervisor.wait()

    def why_it_failed(self) -> str:
        if not (status := self._supervisor.returncode):
            return ""
        if status < 0 or status - 128 in set(signal.Signals):
            name = signal.Signals(-status if status < 0 else status - 128).name
            return f"ended by {name}{', as when memory runs out' if name == 'SIGKILL' else ''}"
        lines = self.last_lines(200)
        errors = [line for line in lines if re.search(r"(Error|Exception|error):", line)]
        return ": ".join([f"exit status {status}", *(errors or lines)[-1:]])[:500]

    def last_lines(self, count: int) -> list[str]:
        lines = self.log.read_text(errors="replace").splitlines()
        return [line.rstrip() for line in lines if line.strip()][-count:]
