"""`gaudi-ext train`."""

import io
import sys

from tqdm.auto import tqdm

from optimum_gaudi_ext.cli.flags import parsed
from optimum_gaudi_ext.finetune.preview import preview_records, preview_tokens


def main(argv: list[str], rehearsal_dir: str | None = None) -> None:
    """A rehearsal names the temporary folder that stands in for `outputs`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The data may hold what a terminal can't show.
        sys.stdout.reconfigure(errors="backslashreplace")
    with parsed(argv) as flags:
        if flags.preview:
            has_model = {"model", "max_length", "chat_template"} & {*flags.given}
            print((preview_tokens if has_model else preview_records)(flags.job))
            return
        if rehearsal_dir and "output_dir" not in flags.given:
            print("A rehearsal keeps its files only if you pass --output_dir.", file=sys.stderr)
        from optimum_gaudi_ext.finetune.run import fine_tune  # A preview does not wait for torch.

        fine_tune(flags.job, _say, rehearsal_dir)


def _say(text: str) -> None:
    with tqdm.external_write_mode():  # Not into the middle of a progress bar.
        print(text, flush=True)
