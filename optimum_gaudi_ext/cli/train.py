"""`gaudi-ext train`."""

import argparse
import io
import sys

from optimum_gaudi_ext.cli.data.columns import ROLES, Columns
from optimum_gaudi_ext.cli.data.preview import preview
from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.output_folder import OutputFolder, default_folder
from optimum_gaudi_ext.cli.train_checks import check_flags, check_our_flags
from optimum_gaudi_ext.cli.train_flags import parse, training_arguments


def main(argv: list[str], purpose: str | None = None) -> None:
    """A run with a `purpose`, such as a rehearsal, keeps out of the folders of other runs."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The data may hold what a terminal can't show.
        sys.stdout.reconfigure(errors="backslashreplace")
    flags, given = parse(argv)
    check_our_flags(flags)
    data, eval_data = _find_data(flags, argv)
    if flags.preview:
        print(preview("Data", data))
        if eval_data:
            print(f"\n{preview('Evaluation data', eval_data)}")
        return

    # Ranks pick the folder before they meet in the arguments, so before any of them makes it.
    if flags.output_dir is None:
        flags.output_dir = default_folder(flags.model, given, purpose)
    arguments = training_arguments(flags)
    check_flags(arguments)
    folder = OutputFolder(arguments, given, purpose)

    from optimum_gaudi_ext.cli.fine_tune import Job, fine_tune

    buckets_chosen = "shape_buckets" in given
    job = Job(flags.model, data, eval_data, flags.max_length, flags.lora_rank, buckets_chosen)
    fine_tune(job, arguments, folder)


def _find_data(flags: argparse.Namespace, argv: list[str]) -> tuple[Data, Data | None]:
    columns = Columns(**{role: getattr(flags, f"{role}_column") for role in ROLES})
    eval_data = Data(flags.eval_data, columns) if flags.eval_data else None
    data = Data(flags.data, columns, without=eval_data)
    names = [word.partition("=")[0].replace("-", "_") for word in argv]
    for name, one in (("data", data), ("eval_data", eval_data)):
        if one and names.count(f"__{name}") > 1:
            one.tally.note(f"Only the last --{name} counts. For several, write --{name} ONE TWO.")
    return data, eval_data
