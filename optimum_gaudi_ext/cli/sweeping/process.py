"""The process of one trial."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from optimum_gaudi_ext.integrations.trial_reports import FILE_VARIABLE, RANK_VARIABLES, Reports
from optimum_gaudi_ext.planning.secrets import hide

# A launcher may have started the sweep, but a trial is no rank of its job.
_LAUNCHER_VARIABLES = (
    *RANK_VARIABLES,
    *("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


class TrialProcess:
    def __init__(
        self, command: list[str], log: Path, variables: Mapping[str, str], locks: Sequence[int] = ()
    ) -> None:
        """`locks` are file descriptors that stay open until the trial's last process is gone."""
        self.log, self._command = log, command
        reports = log.with_suffix(".jsonl").absolute()
        self.reports = Reports(reports)
        inherited = {k: v for k, v in os.environ.items() if k not in _LAUNCHER_VARIABLES}
        ours = {FILE_VARIABLE: str(reports), "PYTHONUNBUFFERED": "1"}
        with log.open("wb") as output:
            self._warden = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.warden", *command],
                env={**inherited, **variables, **ours},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=locks,
                start_new_session=True,  # Ctrl-C is for the sweep alone.
            )

    def status(self) -> int | None:
        return self._warden.poll()

    def kill(self) -> None:
        """No SIGTERM first: a trainer would answer it with a checkpoint that nobody reads."""
        self._warden.communicate()
        printed = self.log.read_text(errors="surrogateescape")  # Scripts print their flags.
        if (hidden := hide(printed, self._command)) != printed:
            self.log.write_text(hidden, errors="surrogateescape")

    def why_it_failed(self) -> str:
        status = self._warden.returncode
        if status < 0 or status - 128 in set(signal.Signals):
            name = signal.Signals(-status if status < 0 else status - 128).name
            return f"ended by {name}{', as when memory runs out' if name == 'SIGKILL' else ''}"
        lines = last_lines(self.log, 200)
        errors = [line for line in lines if re.search(r"(Error|Exception|error):", line)]
        return ": ".join([f"exit status {status}", *(errors or lines)[-1:]])[:500]


def last_lines(log: Path, count: int) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 65536, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return [line.rstrip() for line in lines if line.strip()][-count:]
