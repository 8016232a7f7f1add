"""`gaudi-ext run [--cards N] script.py [flags]`."""

import argparse
import os
import runpy
import signal
import sys
from pathlib import Path

from optimum_gaudi_ext.cli.flags import Parser, checked_script, parse_bool
from optimum_gaudi_ext.planning.inputs import SdkMode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.runtime.imports import ModeForEarlyLoad, import_transformers, sdk_held_back

_TORCHRUN_OPTIONS = (
    *("nnodes", "node_rank", "master_addr", "master_port", "local_addr", "max_restarts"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
)
_GRACE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_SECONDS_TO_SAVE = "600"  # Torchrun's own 30 would cut a large checkpoint short.


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="gaudi-ext run",
        description="Run a script so that its own training arguments decide the Gaudi mode and "
        "the autocast lists, whatever it imports first.",
    )
    parser.add_argument("--cards", type=int, help="processes on this machine, one per card")
    for name in _TORCHRUN_OPTIONS:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        parser.add_argument(*spellings, help="with --cards, passed to torchrun")
    parser.add_argument("script", help="a Python file")
    parser.add_argument("flags", nargs="*", default=[], help="passed to the script as they are")
    ours = own_words(argv)
    options, flags = parser.parse_args(argv[:ours]), argv[ours:]
    script = checked_script(options.script)
    passed = [f"--{name}={value}" for name in _TORCHRUN_OPTIONS if (value := vars(options)[name])]
    if options.cards is not None:
        sys.exit(launch(options.cards, passed, ["optimum_gaudi_ext", "run", script, *flags]))
    if passed:
        raise GaudiError(f"{passed[0]} needs --cards, the number of processes on this machine.")
    run_script(script, flags)


def own_words(argv: list[str]) -> int:
    """How many words are ours: the options, each with one value, and then the script."""
    index = 0
    while index < len(argv) and argv[index].startswith("-"):
        index += 1 if "=" in argv[index] else 2
    return index + 1


def launch(cards: int, options: list[str], module: list[str]) -> int:
    """Run a module, with its words, on each card, and return the exit status.

    Torchrun ends every rank when one dies, and passes signals on.
    """
    if cards < 1:
        raise GaudiError(f"--cards must be 1 or more, not {cards}.")
    on_this_machine = [
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
        "--local_addr=127.0.0.1",
    ]
    rank = ["-m", "--", *module]
    # A loaded SDK would write its variables here, and the ranks would inherit them.
    with sdk_held_back():
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    environment.write({_GRACE_VARIABLE: os.environ.get(_GRACE_VARIABLE, _SECONDS_TO_SAVE)})
    try:
        torchrun.run(
            torchrun.parse_args([f"--nproc_per_node={cards}", *(options or on_this_machine), *rank])
        )
    except SignalException as stop:  # The ranks were given the signal, and have ended.
        return 128 + stop.sigval
    except ChildFailedError as failure:
        first, how = failure.get_first_failure()
        if 128 + signal.SIGTERM in (rank.exitcode for rank in failure.failures.values()):
            return 128 + signal.SIGTERM  # They saved and stopped, as asked.
        print(f"gaudi-ext: rank {first} failed first, with status {how.exitcode}.", file=sys.stderr)
        return int(how.exitcode) if how.exitcode > 0 else 1
    return 0


def run_script(script: str, flags: list[str]) -> None:
    if mode := mode_in_flags(flags):
        sys.meta_path.insert(0, ModeForEarlyLoad(mode))
    # A script that builds no Gaudi arguments has only autoload to bring it the SDK.
    if os.environ.get("PT_HPU_AUTOLOAD") != "1":
        import_transformers()
    sys.argv = [script, *flags]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def mode_in_flags(flags: list[str]) -> SdkMode | None:
    """The SDK mode that a command line plainly asks for."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("use_lazy_mode", "torch_compile", "torch_compile_backend", "torch_compile_mode"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", nargs="?", const="true")
    given = {
        name: parse_bool(value) is not False
        for name, value in vars(parser.parse_known_args(flags)[0]).items()
        if value is not None
    }
    lazy = given.pop("use_lazy_mode", None)
    if lazy is False or any(given.values()):
        return "eager"
    return "lazy" if lazy else None
