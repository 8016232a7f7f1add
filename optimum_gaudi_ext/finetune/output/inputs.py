"""Refuses a `gaudi-ext train` job that would delete or write over something that it reads."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.checkpoints.inputs import holders
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model import companions
from optimum_gaudi_ext.finetune.output.publishing import ADAPTER
from optimum_gaudi_ext.planning.messages import GaudiError

_PATH_FLAGS = (
    *("chat_template", "resume_from_checkpoint", "gaudi_config_name"),
    *("deepspeed", "fsdp_config", "accelerator_config"),
)
_CHECKPOINT = re.compile(r"checkpoint-\d+")
# Our working files, and a model's.
_WRITTEN = (
    *(".partial-*", ".gaudi-*", ".switch", "_gaudi_undo", "global_step*"),
    *("README.md", "training_args.bin", "gaudi_config.json", "adapter_config.json"),
    *("*model*.safetensors*", "*model*.bin*"),
    *(pattern.partition("/")[0] for pattern in companions.PATTERNS),
)


def require_inputs_spared(
    folder: Path, job: Job, given: dict[str, Any], flags_file: str | None
) -> None:
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    saved = (*_WRITTEN, ADAPTER) if job.lora and job.lora.merge else _WRITTEN
    checkpoints = [one for one in entries if _CHECKPOINT.fullmatch(one.name)]
    written = [one for one in entries if any(fnmatchcase(one.name, name) for name in saved)]
    for flag, name in _inputs(job, given, flags_file):
        source = os.path.expanduser(name)
        places = holders(source, [*checkpoints, *written])
        if flag == "--resume_from_checkpoint":  # One of this folder's becomes the run's own.
            places = [one for one in places if not (one in checkpoints and one.samefile(source))]
        if places:
            raise GaudiError(
                f"This run would write over or delete {places[0]}, which it reads for {flag} "
                f"{name}. Name another --output_dir, or move that out of it."
            )


def _inputs(job: Job, given: dict[str, Any], flags_file: str | None) -> Iterator[tuple[str, str]]:
    yield "--model", job.model
    for flag, data in (("--data", job.data), ("--eval_data", job.eval_data)):
        sources = (data.sources if data else None) or ()
        yield from ((flag, str(source)) for source in sources if isinstance(source, Path))
    yield from ((f"--{n}", given[n]) for n in _PATH_FLAGS if isinstance(given.get(n), str))
    if flags_file:
        yield "its flags, in", flags_file
