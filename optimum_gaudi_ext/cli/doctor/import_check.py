"""Has a child process import torch, plan and load the SDK, and reads how far it got."""

import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.doctor import child
from optimum_gaudi_ext.cli.utils import write_atomically
from optimum_gaudi_ext.runtime import recipe_cache

_START = (
    "import json, sys; request = json.load(open(sys.argv[1])); sys.path[:] = request['path']; "
    f"from {__package__}.probe import main; main(request['flags'], sys.argv[2], request['kernels'])"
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

    def save(self, file: Path) -> None:
        write_atomically(file, json.dumps(asdict(self)).encode())


def check_imports(flags: list[str], timeout: float, kernels: bool = False) -> ImportCheck:
    with tempfile.TemporaryDirectory(prefix="gaudi-doctor-", ignore_cleanup_errors=True) as name:
        # In a private folder: other users can read a command line, and flags may hold a token.
        request, answer = Path(name, "request"), Path(name, "answer")
        asked = {"flags": flags, "kernels": kernels, "path": list(map(str, sys.path))}
        request.write_text(json.dumps(asked))
        ImportCheck().save(answer)
        command = [sys.executable, "-u", "-c", _START, str(request), str(answer)]
        outcome = child.run(command, timeout, _harmless_environment(name))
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
