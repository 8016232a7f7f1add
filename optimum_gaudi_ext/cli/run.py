"""`gaudi-ext run [--cards N] [Gaudi flags] PROGRAM [its flags]`."""

import argparse
import os
import signal
import sys

from optimum_gaudi_ext.cli import program, train
from optimum_gaudi_ext.cli.flags import Parser
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment, launcher
from optimum_gaudi_ext.runtime.imports import sdk_held_back

_TORCHRUN_OPTIONS = (
    *("nnodes", "node_rank", "master_addr", "master_port", "local_addr", "max_restarts"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
)
_GRACE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_SECONDS_TO_SAVE = "600"  # Torchrun's own 30 would cut a large checkpoint short.


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="gaudi-ext run",
        usage=program.USAGE,
        description="Run a training program on a Gaudi, unchanged. Its arguments, trainers and "
        "Accelerator get what our classes give.",
        epilog=program.EPILOG,
    )
    parser.add_argument("--cards", type=int, help="processes on this machine, one per card")
    add_torchrun_options(parser, "with --cards, passed to torchrun")
    options, job = program.parse(parser, argv)
    passed = torchrun_words(options)
    # The program may start torchrun too.
    environment.write({_GRACE_VARIABLE: os.environ.get(_GRACE_VARIABLE, _SECONDS_TO_SAVE)})
    if options.cards is not None:
        job.require_one_launcher()
        sys.exit(launch(options.cards, passed, ["optimum_gaudi_ext", "run", *job.as_words()]))
    if passed:
        raise GaudiError(f"{passed[0]} needs --cards, the number of processes on this machine.")
    start(job)


def add_torchrun_options(parser: Parser, text: str) -> None:
    for name in _TORCHRUN_OPTIONS:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        parser.add_argument(*spellings, help=text)


def torchrun_words(options: argparse.Namespace) -> list[str]:
    return [f"--{name}={value}" for name in _TORCHRUN_OPTIONS if (value := vars(options)[name])]


def start(job: program.Program, rehearsal_dir: str | None = None) -> None:
    if job.is_train:
        train.main([*job.words[1:], *job.flag_words], rehearsal_dir)
    else:
        job.start(waits=rehearsal_dir is not None)


def launch(cards: int, options: list[str], module: list[str]) -> int:
    """Run a module, with its words, on each card, and return the exit status.

    Torchrun ends every rank when one dies, and passes signals on.
    """
    if cards < 1:
        raise GaudiError(f"--cards must be 1 or more, not {cards}.")
    if launcher.is_a_rank_of_torchrun():
        raise GaudiError("A launcher has started this process already. Drop it, or --cards.")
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
