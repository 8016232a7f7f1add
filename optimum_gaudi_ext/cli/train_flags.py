"""The command line of `gaudi-ext train`."""

import argparse
import dataclasses
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from optimum_gaudi_ext.cli import flags_file
from optimum_gaudi_ext.cli.data.columns import ROLES
from optimum_gaudi_ext.cli.train_checks import as_flag_errors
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


class _OneMessage(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # The usage text runs to pages.
        if message.startswith("unrecognized") and os.path.exists(word := message.split(" ")[2]):
            message += f". To train on {word}, put --data before it"
        raise GaudiError(f"{message}. See `gaudi-ext train --help`.")


def parse(argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Return every flag, and those that the user gave. Neither the SDK nor a model is loaded."""
    from_file = {}
    if argv and argv[0].lower().endswith(flags_file.SUFFIXES) and not argv[0].startswith("-"):
        from_file, argv = flags_file.read_flags(Path(argv[0]).expanduser()), argv[1:]
    words = [word for entry in from_file.values() for word in entry] + argv

    if "--preview" in words:  # Alone with our own flags, it need not wait for torch's import.
        parser: argparse.ArgumentParser = _OneMessage(add_help=False, allow_abbrev=False)
        _add_our_flags(parser)
        flags, others = parser.parse_known_args(words)
        if flags.preview and not others:
            return flags, {}

    parser = _whole_parser()
    for where, entry in from_file.items():
        try:
            parser.parse_args(entry)
        except GaudiError as error:
            raise GaudiError(f"{where}: {error}") from error
    flags, unset = parser.parse_args(words), object()
    blank = argparse.Namespace(**dict.fromkeys(vars(flags), unset))
    given = vars(parser.parse_args(words, blank))
    return flags, {name: value for name, value in given.items() if value is not unset}


def training_arguments(flags: argparse.Namespace) -> "GaudiTrainingArguments":
    from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

    names = (field.name for field in dataclasses.fields(GaudiTrainingArguments) if field.init)
    with as_flag_errors():
        return GaudiTrainingArguments(**{name: getattr(flags, name) for name in names})


def _whole_parser() -> argparse.ArgumentParser:
    import_transformers()
    from transformers.hf_argparser import HfArgumentParser

    from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

    class Parser(_OneMessage, HfArgumentParser):
        pass

    ours = argparse.ArgumentParser(add_help=False)
    _add_our_flags(ours)
    classes: Any = [GaudiTrainingArguments]
    parser = Parser(
        classes,
        parents=[ours],
        prog="gaudi-ext train",
        usage="%(prog)s [FLAGS.yaml] [--model NAME] [--data NAME ...] [any flag below]",
        description="Fine-tune a causal language model on text, prompts and completions, or chats. "
        "A YAML or JSON file of flags may come first; flags after it win.",
    )
    parser.set_defaults(**_OUR_DEFAULTS)
    if importlib.util.find_spec("tensorboard"):
        parser.set_defaults(report_to="tensorboard")
    return parser


def _add_our_flags(parser: argparse.ArgumentParser) -> None:
    def add(name: str, text: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, help=text, **options)

    add(
        "model", "A causal language model: a Hub name or a folder.", default="distilbert/distilgpt2"
    )
    add(
        "data",
        "Files (text, JSON Lines, JSON, CSV, TSV, Parquet), folders, or data sets of the Hub as "
        "OWNER/NAME[:CONFIG[:SPLIT]]. Unset, the Python manual.",
        nargs="+",
    )
    add("eval_data", "The same, to evaluate on. Unset, the end of --data is held out.", nargs="+")
    for role in ROLES:
        add(f"{role}_column", f"The column that holds the {role}, if not {role!r}.")
    add("max_length", "Tokens in each row of a batch.", type=int, default=128)
    add("lora_rank", "Train LoRA adapters of this rank. 0 trains all weights.", type=int, default=0)
    add(
        "preview",
        "Print the number of records, the columns used and the first records, and stop.",
        type=_truth,
        nargs="?",
        const=True,
        default=False,
    )


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() in ("true", "yes", "1")
