"""Refuses a job that would delete or write over something that it reads."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from optimum_gaudi_ext.checkpoints.inputs import holders
from optimum_gaudi_ext.finetune.data.reading import JobData
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model import companions
from optimum_gaudi_ext.finetune.output.folder import checkpoints_in
from optimum_gaudi_ext.finetune.output.publishing import ADAPTER
from optimum_gaudi_ext.planning.messages import GaudiError

_PATH_FLAGS = (
    *("chat_template", "resume_from_checkpoint", "gaudi_config_name"),
    *("deepspeed", "fsdp_config", "accelerator_config"),
)
# Our working files, and a model's.
_WRITTEN = (
    *(".partial-*", ".gaudi-*", ".switch", "_gaudi_undo", "global_step*"),
    *("README.md", "training_args.bin", "gaudi_config.json", "adapter_config.json"),
    *("*model*.safetensors*", "*model*.bin*"),
    *(pattern.partition("/")[0] for pattern in companions.PATTERNS),
)


def require_inputs_spared(folder: Path, job: Job, data: JobData) -> None:
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    saved = (*_WRITTEN, ADAPTER) if job.merge else _WRITTEN
    checkpoints = checkpoints_in(folder)
    written = [one for one in entries if any(fnmatchcase(one.name, name) for name in saved)]
    for flag, name in _inputs(job, data):
        source = os.path.expanduser(name)
        places = holders(source, [*checkpoints, *written])
        if flag == "--resume_from_checkpoint":  # One of this folder's becomes the run's own.
            places = [one for one in places if not (one in checkpoints and one.samefile(source))]
        if places:
            raise GaudiError(
                f"This run would write over or delete {places[0]}, which it reads for {flag} "
                f"{name}. Name another --output_dir, or move that out of it."
            )


def _inputs(job: Job, data: JobData) -> Iterator[tuple[str, str]]:
    yield "--model", job.model
    for flag, part in (("--data", data.training), ("--eval_data", data.evaluation)):
        sources = (part.sources if part else None) or ()
        yield from ((flag, str(source)) for source in sources if isinstance(source, Path))
    yield from ((f"--{n}", job.flags[n]) for n in _PATH_FLAGS if isinstance(job.flags.get(n), str))
    if job.flags_file:
        yield "its flags, in", job.flags_file
