"""What the commands share of reading a command line, above all the flags of a `train` job."""

import argparse
import functools
import io
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from optimum_gaudi_ext.finetune import FLAGS_FILE_SUFFIXES, flags_file
from optimum_gaudi_ext.finetune.data.columns import ROLES
from optimum_gaudi_ext.finetune.data.files.registry import formats_in_words
from optimum_gaudi_ext.finetune.job import DEFAULTS, Job
from optimum_gaudi_ext.integrations.trial_reports import in_a_sweep
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import hide
from optimum_gaudi_ext.runtime.imports import import_transformers

_TRAIN = "gaudi-ext train"
_SAMPLE_LENGTH = 100
_LISTS = ("data", "eval_data", "lora_targets")
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp32": "fp32", "float32": "fp32", "auto": None}
_BOOLEANS = {  # The words that `HfArgumentParser` takes.
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes the words that it refuses."""
        super().error(hide(message, message.split()))


def checked_script(name: str) -> str:
    if not os.path.isfile(name) or not os.access(name, os.R_OK):
        raise GaudiError(f"There is no script that can be read at {name}.")
    return name


def parse_bool(word: str) -> bool | None:
    """None if the word is neither true nor false."""
    return _BOOLEANS.get(word.lower())


class OneMessageParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # The usage text runs to pages.
        # Never the value of a flag that we don't know: it may be a mistyped --hub_token.
        message = re.sub(r"^(ambiguous option: [^=]*)=.*( could match)", r"\1\2", message)
        raise GaudiError(f"{message}. See `{self.prog} --help`.")

    def parse_all(
        self, words: list[str], into: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        flags, others = self.parse_known_args(words, into)
        if others and os.path.exists(word := others[0]):
            self.error(f"unrecognized argument: {word}. To train on it, put --data before it")
        if names := [word.partition("=")[0].split()[0] for word in others if word[:1] == "-"]:
            self.error(f"unrecognized arguments: {' '.join(names)}")
        if others:
            before = (w.partition("=")[0] for w in words[: words.index(others[0])] if w[:2] == "--")
            place = [" before the first flag", *(f" after {name}" for name in before)][-1]
            self.error(f"unrecognized arguments: there is a word too many{place}")
        return flags


@dataclass(frozen=True)
class TrainFlags:
    job: Job
    given: Collection[str]  # The names of the flags that the user set.
    preview: bool


@contextmanager
def parsed(argv: list[str]) -> Iterator[TrainFlags]:
    """No error in this block shows a secret of these flags, though libraries quote them."""
    words = list(argv)
    try:
        flags = parse(argv)
        words += (f"--{name}={value}" for name, value in flags.job.flags.items())  # A file's too.
        yield flags
    except GaudiError as error:
        if (hidden := hide(str(error), words)) != str(error):
            raise GaudiError(hidden) from None
        raise


def parse(argv: list[str]) -> TrainFlags:
    """Neither the SDK nor a model is loaded."""
    has_file = argv and argv[0].lower().endswith(FLAGS_FILE_SUFFIXES) and argv[0][0] != "-"
    file, words = (argv[0], argv[1:]) if has_file else (None, argv)
    given = _read(file, words)
    ours: dict[str, Any] = {
        n: tuple(v) if n in _LISTS else v for n, v in given.items() if n in DEFAULTS
    }
    ours.setdefault("sample_length", 0 if in_a_sweep() else _SAMPLE_LENGTH)
    training = {name: value for name, value in given.items() if name not in (*ours, "preview")}
    job = Job(**ours, training=training, flags_file=file)
    return TrainFlags(job, given.keys(), given.get("preview", False))


def _read(file: str | None, argv: list[str]) -> dict[str, Any]:
    """The flags that are given, with their values."""
    ours, from_file = OneMessageParser(_TRAIN, add_help=False, allow_abbrev=False), {}
    _add_our_flags(ours)
    if file:
        typed = ours.parse_known_args(argv)[0]
        # Repeated on the command line, these add up. But together they replace the file's.
        replaced = [f"--{name}" for name in _LISTS if getattr(typed, name)]
        entries = flags_file.read_flags(Path(file).expanduser(), typed.encoding).items()
        from_file = {at: one for at, one in entries if one[0].partition("=")[0] not in replaced}
    words = [word for entry in from_file.values() for word in entry] + argv

    if "--preview" in words:  # Alone with our own flags, it need not wait for torch's import.
        flags, others = ours.parse_known_args(words)
        if flags.preview and not others:
            return _given(ours, words, flags)

    parser = _whole_parser()
    for where, entry in from_file.items():
        try:
            parser.parse_all(entry)
        except GaudiError as error:
            raise GaudiError(f"{where}: {error}") from error
    return _given(parser, words, parser.parse_all(words))


def _given(parser: OneMessageParser, words: list[str], flags: argparse.Namespace) -> dict[str, Any]:
    unset = object()
    lists = [name for name in _LISTS if getattr(flags, name)]
    blank = argparse.Namespace(**{name: [] if name in lists else unset for name in vars(flags)})
    given = vars(parser.parse_all(words, blank))
    return {name: value for name, value in given.items() if value is not unset}


@functools.cache
def _whole_parser() -> OneMessageParser:
    import_transformers()
    from transformers.hf_argparser import HfArgumentParser

    from optimum_gaudi_ext.finetune.arguments import TRAINING_DEFAULTS
    from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

    class Whole(OneMessageParser, HfArgumentParser):
        pass

    ours = argparse.ArgumentParser(add_help=False)
    _add_our_flags(ours)
    classes: Any = [GaudiTrainingArguments]
    parser = Whole(
        classes,
        parents=[ours],
        prog=_TRAIN,
        usage="%(prog)s [FLAGS.yaml] [--model NAME] [--data NAME ...] [any flag below]",
        description="Fine-tune a causal language model on text, prompts and completions, or chats. "
        "A YAML or JSON file of flags may come first; flags after it win.",
    )
    parser.set_defaults(**TRAINING_DEFAULTS)  # For the help.
    return parser


def _add_our_flags(parser: argparse.ArgumentParser) -> None:
    def add(name: str, text: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, help=text, **options)

    several = {"nargs": "+", "action": "extend"}
    add("model", "A causal language model: a Hub name or a folder.", default=Job.model)
    add(
        "data",
        f"Files ({formats_in_words()}), folders, or data sets of the Hub as "
        "OWNER/NAME[:CONFIG[:SPLIT]]. Unset, the Python manual.",
        **several,
    )
    add("eval_data", "The same, to evaluate on. Unset, a sample of --data is held out.", **several)
    add(
        "encoding",
        "Of the files that have no byte-order mark, such as cp1252. Unset, UTF-8.",
        type=_encoding,
    )
    for role in ROLES:
        add(f"{role}_column", f"The column that holds the {role}, if not {role!r}.")
    switch = {"type": _boolean, "nargs": "?", "const": True, "default": False}
    add(
        "chat_template",
        "alpaca, chatml, a Jinja file, or a model whose template to use. Unset, the model's own, "
        "or else alpaca.",
    )
    add("max_length", "Tokens in a row. Unset, enough for the longest record.", type=int)
    add(
        "dtype",
        "bf16 or fp32: of the arithmetic and the frozen weights. Unset, bf16 on a Gaudi.",
        type=_dtype,
    )
    add("lora_rank", "Train LoRA adapters of this rank. 0 trains all weights.", type=int, default=0)
    add("lora_alpha", "LoRA's alpha. Unset, twice the rank.", type=float)
    add(
        "lora_targets",
        "The layers to adapt. Unset, each linear one that text trains, but the head and routers.",
        **several,
    )
    add("load_in_4bit", "Hold the frozen weights of a LoRA run in NF4.", **switch)
    add("merge", "Save whole weights from a LoRA run.", **switch)
    add(
        "sample_length",
        "The most tokens in each of the two answers that are printed at the end. 0 prints none.",
        type=int,
        default=_SAMPLE_LENGTH,
    )
    add("preview", "Show the data and stop. With --model, as that model will get it.", **switch)


def _dtype(word: str) -> str | None:
    if word.lower() not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{word!r} is neither bf16 nor fp32")
    return _DTYPES[word.lower()]


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"{name!r} is no text encoding. Name one such as cp1252, cp1250 or shift_jis"
        ) from error
    return name


def _boolean(word: str) -> bool:
    if (value := parse_bool(word)) is None:
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return value
