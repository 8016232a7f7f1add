"""`gaudi-ext train`."""

import argparse
import io
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.flags import parsed
from optimum_gaudi_ext.finetune.checks import check_flags
from optimum_gaudi_ext.finetune.data.records.preview import preview_both
from optimum_gaudi_ext.finetune.job import Job, read_job
from optimum_gaudi_ext.finetune.output.folder import (
    OutputFolder,
    default_folder,
    has_outlived_its_origin,
    likely_checkpoints,
)
from optimum_gaudi_ext.runtime.imports import import_transformers


def main(argv: list[str], rehearsal_dir: str | None = None) -> None:
    """A rehearsal names the temporary folder that stands in for `outputs`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The data may hold what a terminal can't show.
        sys.stdout.reconfigure(errors="backslashreplace")
    with parsed(argv) as (flags, given):
        # Only a file of flags may come before the first flag.
        flags_file = argv[0] if argv and not argv[0].startswith("-") else None
        _run(flags, given, flags_file, rehearsal_dir)


def _run(
    flags: argparse.Namespace,
    given: dict[str, Any],
    flags_file: str | None,
    rehearsal_dir: str | None,
) -> None:
    job = read_job(flags, given)
    if flags.preview:
        print(_preview(job))
        return

    from optimum_gaudi_ext.finetune.arguments import refuses_bf16, training_arguments
    from optimum_gaudi_ext.finetune.mode import choose_mode
    from optimum_gaudi_ext.finetune.output.inputs import require_inputs_spared
    from optimum_gaudi_ext.finetune.output.provenance import Provenance
    from optimum_gaudi_ext.runtime.host import read_host

    # Ranks pick the folder before they meet in the arguments, so before any of them makes it.
    if flags.output_dir is None:
        flags.output_dir = default_folder(rehearsal_dir or "outputs", flags.model, given)
        if rehearsal_dir:
            print("A rehearsal keeps its files only if you pass --output_dir.", file=sys.stderr)
    if has_outlived_its_origin(flags):
        flags.resume_from_checkpoint = None
    before = Provenance(likely_checkpoints(flags))
    if not (job.dtype or refuses_bf16(flags, given)):
        job = replace(job, dtype=before.dtype)
    if flags.merge and "hub_strategy" not in given:
        flags.hub_strategy = "end"
    mode = choose_mode(flags, given, read_host(), before.history)
    arguments = training_arguments(flags, given, job.dtype, mode)
    check_flags(arguments, job)
    folder = OutputFolder(arguments, given, is_rehearsal=bool(rehearsal_dir))
    require_inputs_spared(Path(str(arguments.output_dir)), job, given, flags_file)
    with folder.claimed():
        from optimum_gaudi_ext.finetune.run import fine_tune

        fine_tune(job, arguments, folder)


def _preview(job: Job) -> str:
    if not {"model", "max_length", "chat_template"} & {*job.given}:
        return preview_both(job.data, job.eval_data)

    import_transformers()
    from optimum_gaudi_ext.finetune.model.loading import LanguageModel
    from optimum_gaudi_ext.finetune.tokenization import Tokenization

    return Tokenization(job, LanguageModel(job.model, job.length)).preview()
