"""Has a child process import torch, plan and load the SDK, and reads how far it got."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.planning.secrets import hide
from optimum_gaudi_ext.runtime import child, recipe_cache
from optimum_gaudi_ext.runtime.files import write_atomically

_REQUEST = "GAUDI_DOCTOR_REQUEST"
_START = (
    f"import json, os, sys; request = json.loads(os.environ.pop('{_REQUEST}')); "
    f"sys.path[:] = request['path']; from {__package__}.probe import main; "
    "main(request['flags'], sys.argv[1], request['kernels'])"
)


@dataclass
class ImportCheck:
    stage: str | None = "python"  # None once the child has been through them all.
    failures: dict[str, str] = field(default_factory=dict)  # By stage.
    cards: int | None = None
    plan: dict[str, Any] | None = None
    notices: list[str] = field(default_factory=list)
    kernels: list[tuple[str, bool, str]] = field(default_factory=list)
    bad_flag: str | None = None
    other_flags: list[str] = field(default_factory=list)
    misspelt_flags: dict[str, str] = field(default_factory=dict)

    def save(self, file: Path, flags: Sequence[str] = ()) -> None:
        write_atomically(file, json.dumps(hidden(asdict(self), flags)).encode())


def hidden(value: Any, flags: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {name: hidden(item, flags) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(item, flags) for item in value]
    return hide(value, flags) if isinstance(value, str) else value


def check_imports(flags: list[str], timeout: float, kernels: bool = False) -> ImportCheck:
    with tempfile.TemporaryDirectory(prefix="gaudi-doctor-", ignore_cleanup_errors=True) as name:
        # Flags may hold a token, so they go neither on a command line nor to the disk.
        answer = Path(name, "answer")
        asked = {"flags": flags, "kernels": kernels, "path": list(map(str, sys.path))}
        ImportCheck().save(answer)
        command = [sys.executable, "-u", "-c", _START, str(answer)]
        outcome = child.run(
            command, timeout, {**_harmless_environment(name), _REQUEST: json.dumps(asked)}
        )
        check = ImportCheck(**json.loads(answer.read_text()))
    if check.stage:
        check.failures[check.stage] = f"the process {outcome.ending()}.{outcome.last_lines()}"
    return check


def _harmless_environment(folder: str) -> dict[str, str]:
    """Loading the SDK must not touch the logs, metrics or recipe cache of a running job."""
    variables = {**os.environ, "HABANA_LOGS": folder, "TMPDIR": folder}
    variables[recipe_cache.VARIABLE] = ",false,1024"
    variables.pop("PT_HPU_METRICS_FILE", None)
    return variables
