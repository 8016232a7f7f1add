"""`gaudi-ext train`."""

import argparse
import io
import sys
from typing import Any

from optimum_gaudi_ext.cli.data.columns import ROLES, Columns
from optimum_gaudi_ext.cli.data.preview import preview
from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.output_folder import OutputFolder, default_folder
from optimum_gaudi_ext.cli.train_checks import check_flags, check_our_flags
from optimum_gaudi_ext.cli.train_flags import parse, training_arguments
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import hide


def main(argv: list[str], rehearsal_dir: str | None = None) -> None:
    """A rehearsal names the temporary folder that stands in for `outputs`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The data may hold what a terminal can't show.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(argv)
    try:
        flags, given = parse(argv)
        words += (f"--{name}={value}" for name, value in given.items())  # A file's flags too.
        _run(flags, given, rehearsal_dir)
    except GaudiError as error:  # Libraries quote what they were given.
        if (hidden := hide(str(error), words)) != str(error):
            raise GaudiError(hidden) from None
        raise


def _run(flags: argparse.Namespace, given: dict[str, Any], rehearsal_dir: str | None) -> None:
    check_our_flags(flags)
    data, eval_data = _find_data(flags)
    if flags.preview:
        print(preview("Data", data))
        if eval_data:
            print(f"\n{preview('Evaluation data', eval_data)}")
        return

    # Ranks pick the folder before they meet in the arguments, so before any of them makes it.
    if flags.output_dir is None:
        flags.output_dir = default_folder(rehearsal_dir or "outputs", flags.model, given)
        if rehearsal_dir:
            print("A rehearsal keeps its files only if you pass --output_dir.", file=sys.stderr)
    arguments = training_arguments(flags)
    check_flags(arguments)
    folder = OutputFolder(arguments, given, is_rehearsal=bool(rehearsal_dir))

    from optimum_gaudi_ext.cli.fine_tune import Job, fine_tune

    buckets_chosen = "shape_buckets" in given
    job = Job(flags.model, data, eval_data, flags.max_length, flags.lora_rank, buckets_chosen)
    fine_tune(job, arguments, folder)


def _find_data(flags: argparse.Namespace) -> tuple[Data, Data | None]:
    columns = Columns(**{role: getattr(flags, f"{role}_column") for role in ROLES})
    eval_data = Data(flags.eval_data, columns, None, flags.encoding) if flags.eval_data else None
    data = Data(flags.data, columns, eval_data, flags.encoding)
    if flags.encoding and not any(one and one.has_text_files for one in (data, eval_data)):
        data.stats.note("--encoding has no effect on this data, which is in no file of text.")
    return data, eval_data
