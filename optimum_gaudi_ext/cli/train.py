"""`gaudi-ext train`: the command line."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from optimum_gaudi_ext.cli.documents import read_documents
from optimum_gaudi_ext.cli.train_checks import as_flag_errors, check_flags, check_output_folder
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.imports import import_transformers

if TYPE_CHECKING:
    from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

_OUR_DEFAULTS = {
    "num_train_epochs": 1.0,
    "logging_steps": 10,
    "per_device_train_batch_size": 4,
    "save_total_limit": 1,
    "do_train": True,
    "do_eval": True,
}


@dataclass
class Job:
    model: str = field(
        default="distilbert/distilgpt2",
        metadata={"help": "A causal language model: a Hub name or a folder."},
    )
    data: str | None = field(
        default=None,
        metadata={
            "help": 'A text file, or JSON Lines with a "text" key. Unset, the Python manual.'
        },
    )
    max_length: int = field(default=128, metadata={"help": "Tokens in each packed block."})


def main(argv: list[str]) -> None:
    import_transformers()
    job, arguments = _parse(argv)
    if job.max_length < 2:
        raise GaudiError(f"--max_length must be 2 or more, not {job.max_length}.")
    check_flags(arguments)
    check_output_folder(arguments)
    documents = read_documents(job.data)

    from optimum_gaudi_ext.cli.fine_tune import fine_tune

    fine_tune(job.model, documents, job.max_length, arguments)


def _parse(argv: list[str]) -> "tuple[Job, GaudiTrainingArguments]":
    from transformers.hf_argparser import HfArgumentParser

    from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

    class Parser(HfArgumentParser):
        def error(self, message: str) -> NoReturn:  # The usage text runs to pages.
            raise GaudiError(f"{message}. See `gaudi-ext train --help`.")

    classes: Any = (Job, GaudiTrainingArguments)
    parser = Parser(
        classes,
        prog="gaudi-ext train",
        usage="%(prog)s [--model NAME] [--data FILE] [--max_length N] [any training flag]",
        description="Fine-tune a causal language model on text, packed into blocks of one length.",
    )
    parser.set_defaults(**_OUR_DEFAULTS)
    # Ranks pick the folder before they meet in the arguments, so before any of them makes it.
    given = parser.parse_args(argv)
    parser.set_defaults(output_dir=_free_folder(given.model))
    with as_flag_errors():
        job, arguments = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    return job, arguments


def _free_folder(model: str) -> str:
    name = Path(model).resolve().name
    folders = (f"outputs/{name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(folder for folder in folders if not os.path.lexists(folder))
