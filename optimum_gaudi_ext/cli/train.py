"""`gaudi-ext train`: the command line, and every check that can be made before the work."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from optimum_gaudi_ext.cli.documents import read_documents
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime.imports import import_transformers

if TYPE_CHECKING:
    from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

_OUR_DEFAULTS = {"num_train_epochs": 1.0, "logging_steps": 10, "per_device_train_batch_size": 4}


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
    _check_flags(arguments)
    _check_output_folder(arguments)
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
    with _as_flag_errors():
        job, arguments = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    return job, arguments


@contextmanager
def _as_flag_errors() -> Iterator[None]:
    """Transformers refuses flags, and the files that they name, with these."""
    try:
        yield
    except GaudiError:
        raise
    except (ValueError, OSError, ImportError, TypeError) as error:
        raise GaudiError(str(error)) from error


def _free_folder(model: str) -> str:
    name = Path(model).resolve().name
    folders = (f"outputs/{name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(folder for folder in folders if not os.path.lexists(folder))


def _check_flags(arguments: "GaudiTrainingArguments") -> None:
    for name in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(arguments, name):
            raise GaudiError(
                f"--{name} would round the weights in the evaluation before training. Drop it; "
                "--bf16 covers evaluation too."
            )
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        if getattr(arguments, name) < 1:
            raise GaudiError(f"--{name} must be 1 or more.")
    if arguments.gradient_accumulation_steps < 1 or not arguments.learning_rate >= 0:
        raise GaudiError(
            "--gradient_accumulation_steps must be 1 or more, and --learning_rate 0 or more."
        )
    if arguments.max_steps <= 0 and not arguments.num_train_epochs > 0:
        raise GaudiError("There is nothing to do: set --num_train_epochs or --max_steps above 0.")
    checkpoint = arguments.resume_from_checkpoint
    if checkpoint and not Path(checkpoint, "trainer_state.json").is_file():
        raise GaudiError(
            f"--resume_from_checkpoint {checkpoint} is no checkpoint. Name a checkpoint-N folder."
        )
    if arguments.do_predict:
        report(["--do_predict has no effect: there is no test set."], arguments.gaudi_strict)


def _check_output_folder(arguments: "GaudiTrainingArguments") -> None:
    folder = Path(str(arguments.output_dir)).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise GaudiError(f"--output_dir {folder}: {existing} is no folder that can be written to.")
    in_use = existing == folder and any(folder.iterdir())
    if in_use and not (arguments.overwrite_output_dir or arguments.resume_from_checkpoint):
        raise GaudiError(
            f"--output_dir {folder} is not empty. Name another, or pass --overwrite_output_dir, "
            "or --resume_from_checkpoint with one of its checkpoints."
        )
