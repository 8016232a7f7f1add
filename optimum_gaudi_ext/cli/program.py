"""The words that `run` and `rehearse` share: our flags, then a program, then the program's own."""

import argparse
import functools
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from optimum_gaudi_ext import patching
from optimum_gaudi_ext.cli.flags import OneMessageParser, parse_bool
from optimum_gaudi_ext.patching import early_load, launchers
from optimum_gaudi_ext.patching import flags as outer_flags
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.runtime.imports import import_transformers

USAGE = "%(prog)s [options] [Gaudi flags] (SCRIPT | -m MODULE | COMMAND | train) [its own flags]"
EPILOG = (
    "The Gaudi flags, such as --use_lazy_mode or --shape_buckets 4, and --torch_compile, come "
    "before the program, whatever its own parser knows. The words after it are the program's."
)
_SITE = str(Path(__file__).with_name("site"))
_STOCK_FIELDS = ("optim", "adam_epsilon", "logging_nan_inf_filter")  # Each parser knows them.
_LAUNCHERS = ("deepspeed", "ds", "mpirun", "mpiexec", "srun")  # Those that use no torchrun.


@dataclass(frozen=True)
class Program:
    words: list[str]  # As they would follow `python`, or stand alone.
    flags: dict[str, Any]
    flag_words: list[str]
    is_patched: bool

    @property
    def name(self) -> str:
        return self.words[self.words[0] == "-m"]

    @property
    def is_train(self) -> bool:
        return self.words[0] == "train"

    @property
    def is_a_script(self) -> bool:
        """Any file is, as for `python`, unless it starts by naming another interpreter."""
        if self.is_train or not os.path.isfile(self.words[0]):
            return False
        with open(self.words[0], "rb") as file:
            first = file.readline(200)
        is_foreign = first.startswith((b"#!", b"\x7fELF")) and b"python" not in first
        return self.words[0].endswith(".py") or not is_foreign

    def as_words(self) -> list[str]:
        return [*["--unpatched"] * (not self.is_patched), *self.flag_words, *self.words]

    def require_one_launcher(self) -> None:
        if Path(self.words[0]).name in _LAUNCHERS:
            raise GaudiError(
                f"{self.words[0]} starts the processes itself, so --cards would launch the job "
                "twice. Drop one of the two."
            )

    def start(self, waits: bool = False) -> None:
        """In this process. A program that is no Python takes its place, unless it `waits`."""
        others = [one for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one != _SITE]
        path = os.pathsep.join(filter(None, [_SITE * self.is_patched, *others]))
        environment.write({"PYTHONPATH": path or None})
        outer_flags.hand_down(self.flags if self.is_patched else None)
        launchers.note_this_rank()
        (patching if self.is_patched else early_load).install()
        first, *rest = self.words
        run: Callable[[], object]
        if first == "-m":
            sys.argv = rest
            sys.path.insert(0, os.getcwd())
            run = functools.partial(runpy.run_module, rest[0], run_name="__main__", alter_sys=True)
        elif self.is_a_script:
            sys.argv = [first, *rest]
            sys.path.insert(0, str(Path(first).resolve().parent))
            run = functools.partial(_run_script, os.path.abspath(first))
        elif installed := entry_points(group="console_scripts", name=first):
            sys.argv = [_executable(first) or first, *rest]
            run = functools.partial(_call, next(iter(installed)))
        elif waits:
            sys.exit(subprocess.call(self.words, executable=_executable(first)))
        else:
            os.execv(str(_executable(first)), self.words)
        with outer_flags.required_to_be_read(self.name):
            run()


def _run_script(path: str) -> None:
    """As `python` does. `runpy` can't give it an absolute `__file__` and leave `sys.argv`."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


def _call(command: EntryPoint) -> None:
    sys.exit(command.load()())


def parse(
    parser: argparse.ArgumentParser,
    argv: list[str],
    before_torch: Callable[[], None] = lambda: None,
) -> tuple[argparse.Namespace, Program]:
    """`parser` has the command's own options. Reading a Gaudi flag imports torch."""
    parser.add_argument(
        "--unpatched", action="store_true", help="leave the stock classes and launchers as they are"
    )
    ours, flag_words, words = _split(parser, argv, before_torch)
    options = parser.parse_args(ours)
    if words in ([], ["-m"]):
        parser.error("name a program: a script, -m MODULE, a command, or train")
    if options.unpatched and flag_words:
        raise GaudiError(
            f"{flag_words[0].partition('=')[0]} can't reach an --unpatched program. Put it after "
            "the program's name, if its parser knows it."
        )
    flags = _read(flag_words, parser.prog) if flag_words else {}
    program = Program(words, flags, flag_words, not options.unpatched)
    _require(program)
    return options, program


def _split(
    parser: argparse.ArgumentParser, argv: list[str], before_torch: Callable[[], None]
) -> tuple[list[str], ...]:
    """The command's options, the Gaudi flags, and the program."""
    ours, flags, words = list[str](), list[str](), list(argv)
    known = parser._option_string_actions
    while words and words[0].startswith("-") and words[0] != "-m":
        if (word := words.pop(0)) == "--":
            break
        name, is_joined, _ = word.partition("=")
        if name not in known:
            before_torch()
        action = known.get(name) or _flag_parser()._option_string_actions.get(name)
        if action is None:
            raise GaudiError(
                f"{name} is no option of `{parser.prog}`, and no Gaudi flag. The program's own "
                "flags come after its name."
            )
        count = 0 if is_joined else _values_of(action, words)
        (ours if name in known else flags).extend([word, *words[:count]])
        del words[:count]
    return ours, flags, words


def _values_of(action: argparse.Action, words: list[str]) -> int:
    """How many of the words that follow a flag are its values, and not the program."""
    if action.nargs == "?":
        return int(bool(words) and parse_bool(words[0]) is not None)
    if action.nargs == "+":
        from optimum_gaudi_ext.modeling.registry import REPLACEMENTS

        names = [replacement.name for replacement in REPLACEMENTS]
        return max(next((n for n, word in enumerate(words) if word not in names), len(words)), 1)
    return int(action.nargs is None)


@functools.cache
def _flag_parser() -> OneMessageParser:
    import_transformers()
    from transformers.hf_argparser import HfArgumentParser

    from optimum_gaudi_ext.training.flags.fields import GaudiFields

    class FlagParser(OneMessageParser, HfArgumentParser):
        pass

    classes: Any = [GaudiFields]
    parser = FlagParser(classes, add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--torch_compile", "--torch-compile", nargs="?", const=True, type=parse_bool
    )
    return parser


def _read(words: list[str], command: str) -> dict[str, Any]:
    from optimum_gaudi_ext.training.flags.fields import GaudiFields, check_values

    parser, unset = _flag_parser(), object()
    parser.prog = command
    names = [*(field.name for field in fields(GaudiFields)), "torch_compile"]
    parsed = vars(parser.parse_all(words, argparse.Namespace(**dict.fromkeys(names, unset))))
    flags = {name: value for name, value in parsed.items() if value is not unset}
    if stock := [name for name in _STOCK_FIELDS if name in flags]:
        raise GaudiError(f"--{stock[0]} is the program's own flag, so it comes after its name.")
    if flags.get("torch_compile", True) is None:
        raise GaudiError("--torch_compile must be true or false.")
    check_values(GaudiFields(**{n: v for n, v in flags.items() if n != "torch_compile"}))
    if os.path.exists(config := flags.get("gaudi_config_name", "")):
        flags["gaudi_config_name"] = os.path.abspath(config)  # The program may change its folder.
    return flags


def _require(program: Program) -> None:
    first = program.words[0]
    if first == "-m":
        package = program.name.partition(".")[0]
        if not (PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)):
            raise GaudiError(f"There is no module named {program.name}.")
    elif os.path.isfile(first) and not os.access(first, os.R_OK):
        raise GaudiError(f"There is no script that can be read at {first}.")
    elif not (program.is_train or program.is_a_script or _executable(first)):
        raise GaudiError(f"There is no script, and no command that can be run, named {first}.")


def _executable(name: str) -> str | None:
    """This environment's first, as it need not be active."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
