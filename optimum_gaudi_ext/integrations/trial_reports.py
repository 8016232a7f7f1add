"""How a trial talks to its sweep: it appends a line to a file, and waits for the answering line.

So a trial needs neither Optuna nor the study's password, and takes no step once it is pruned.
"""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

FILE_VARIABLE = "GAUDI_SWEEP_REPORTS"
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def in_a_sweep() -> bool:
    return bool(os.environ.get(FILE_VARIABLE))


def report_to_sweep(metrics: Mapping[str, float], step: int) -> None:
    """Give `gaudi-ext sweep` the results of the evaluation after `step` optimizer steps.

    Raises `SystemExit` if the sweep ends the trial here. Outside a sweep, and on every rank but
    the first, it does nothing.
    """
    if not in_a_sweep() or any(os.environ.get(name, "0") != "0" for name in RANK_VARIABLES):
        return
    numbers = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Text, or an array.
            numbers[str(name)] = float(value)
    with open(os.environ[FILE_VARIABLE], "a+b") as file:
        file.write(json.dumps({"step": int(step), "metrics": numbers}).encode() + b"\n")
        file.flush()
        answer = b""
        while not answer.endswith(b"\n"):
            time.sleep(0.01)
            answer += file.readline()
    if reason := json.loads(answer).get("stop"):
        raise SystemExit(f"The sweep ends this trial: {reason}.")


class Reports:
    """The sweep's end of the file."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        path.write_bytes(b"")

    def take(self) -> tuple[int, dict[str, float]] | None:
        """The next report's step and metrics, if there is one. The trial waits for `answer`."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            while (line := file.readline()).endswith(b"\n"):
                self._read += len(line)
                if "metrics" in (report := json.loads(line)):
                    return report["step"], report["metrics"]
        return None

    def answer(self, reason_to_stop: str | None) -> None:
        with self._path.open("ab") as file:
            file.write(json.dumps({"stop": reason_to_stop}).encode() + b"\n")
