"""How a trial talks to its sweep: it appends a line to a file, and waits for the answering line.

So a trial needs neither Optuna nor the study's password, and takes no step once it is pruned.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import hide

FILE_VARIABLE = "GAUDI_SWEEP_REPORTS"
_TRIAL_VARIABLE = "GAUDI_SWEEP_TRIAL"
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def in_a_sweep() -> bool:
    return bool(os.environ.get(FILE_VARIABLE))


def trial_environment(values: Mapping[str, Any], output_dir: Path) -> dict[str, str]:
    """The environment that tells a trainer which flags its script was given."""
    trial = {"values": list(values.items()), "output_dir": str(output_dir.resolve())}
    return {_TRIAL_VARIABLE: json.dumps(trial)}


def require_a_real_trial(arguments: Any) -> None:
    """Stop a trainer whose script ignores the sweep's flags."""
    if _TRIAL_VARIABLE not in os.environ:
        return
    trial = json.loads(os.environ[_TRIAL_VARIABLE])
    # Either sign will do: a script may scale a value, or choose its own folder.
    arrived = [getattr(arguments, n) == v for n, v in trial["values"] if hasattr(arguments, n)]
    in_its_folder = Path(arguments.output_dir).resolve().is_relative_to(trial["output_dir"])
    if arrived and not any(arrived) and not in_its_folder:
        raise GaudiError(
            "The script's trainer has neither the sweep's --output_dir nor its values, so all "
            "trials would be the same. Parse the flags, as HfArgumentParser does."
        )


def report_to_sweep(metrics: Mapping[str, float], step: int) -> None:
    """Give `gaudi-ext sweep` the results of the evaluation after `step` optimizer steps.

    Raises `SystemExit` if the sweep ends the trial here. Outside a sweep, and on every rank but
    the first, it does nothing.
    """
    send_report(metrics, step, final=False)


def send_report(metrics: Mapping[str, float], step: int, final: bool) -> None:
    """A `final` one comes after the last step, where pruning would save nothing."""
    if not in_a_sweep() or any(os.environ.get(name, "0") != "0" for name in RANK_VARIABLES):
        return
    numbers = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Text, or an array.
            numbers[hide(str(name), sys.argv)] = float(value)
    with open(os.environ[FILE_VARIABLE], "a+b") as file:
        report = {"step": int(step), "metrics": numbers, "final": final}
        file.write(json.dumps(report).encode() + b"\n")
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

    def follow(self, running: Callable[[], bool]) -> Iterator[tuple[int, dict[str, float], bool]]:
        """Each report, as `send_report` got it. The trial waits for `answer`."""
        with self._path.open("rb") as file:
            while running():
                file.seek(self._read)
                if not (line := file.readline()).endswith(b"\n"):
                    time.sleep(0.02)
                    continue
                self._read += len(line)
                if "metrics" in (report := json.loads(line)):
                    yield report["step"], report["metrics"], report["final"]

    def answer(self, reason_to_stop: str | None) -> None:
        with self._path.open("ab") as file:
            file.write(json.dumps({"stop": reason_to_stop}).encode() + b"\n")
