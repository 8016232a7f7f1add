"""`gaudi-ext rehearse [options] [Gaudi flags] PROGRAM [its flags]`."""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from optimum_gaudi_ext import simulator
from optimum_gaudi_ext.cli import program, run
from optimum_gaudi_ext.cli.flags import Parser
from optimum_gaudi_ext.cli.rehearse import children
from optimum_gaudi_ext.cli.rehearse.job import run_job
from optimum_gaudi_ext.cli.rehearse.record import Record
from optimum_gaudi_ext.cli.rehearse.report import as_text, make_report
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.simulator.switch import card_count


def main(argv: list[str]) -> None:
    activate = functools.cache(_activate)
    options, job = _parse(argv, activate)
    activate()

    print("Rehearsing on a SIMULATED Gaudi. No card is used.", file=sys.stderr)
    if unused := ", ".join(word.partition("=")[0] for word in run.torchrun_words(options)):
        print(f"A rehearsal stays on this machine, so it does not use {unused}.", file=sys.stderr)
    for name in {"--steps", "--cards", "--report"} & {word.split("=")[0] for word in job.words}:
        print(
            f"{name} goes to the job. Put it before {job.words[0]} for rehearse.", file=sys.stderr
        )

    with tempfile.TemporaryDirectory(prefix="gaudi-rehearse-") as folder:
        if options.cards is None:
            record = Record()
            try:
                run_job(job, options.steps, record, folder)
            finally:
                if not {"-h", "--help"} & set(job.words):
                    _publish(children.gather(folder, record), options.report)
            status = record.status
        else:
            rank = [f"{__name__}.rank", folder, str(options.steps or 0), *job.as_words()]
            status = run.launch(options.cards, [], rank)
            _publish(children.gather(folder), options.report)
    if status:
        sys.exit(status)


def _parse(
    argv: list[str], before_torch: Callable[[], None]
) -> tuple[argparse.Namespace, program.Program]:
    parser = Parser(
        prog="gaudi-ext rehearse",
        usage=program.USAGE,
        epilog=program.EPILOG,
        description="Run a job on a simulated Gaudi, and say what will be slow on a real one: "
        "graph breaks, recompilations, new graphs, host reads, data-dependent shapes, padding and "
        "CUDA calls. It never takes a card.",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    parser.add_argument("--cards", type=int, metavar="N", help="run N processes, one per card")
    parser.add_argument("--report", metavar="FILE", help="also write the report there, as JSON")
    run.add_torchrun_options(parser, argparse.SUPPRESS)
    options, job = program.parse(parser, argv, before_torch)
    for name in ("steps", "cards"):
        if (value := vars(options)[name]) is not None and value < 1:
            raise GaudiError(f"--{name} must be 1 or more, not {value}.")
    if options.report is not None:
        options.report = _checked_report(options.report, job.name)
    if options.cards is not None:
        job.require_one_launcher()
        with _as_our_error():
            cards = card_count()
        if options.cards > max(cards, 1):
            raise GaudiError(
                f"--cards {options.cards} is more than the {cards} of the simulated host. "
                "Set GAUDI_SIMULATOR_CARDS to give it more."
            )
    return options, job


def _activate() -> None:
    with _as_our_error():
        simulator.activate()


@contextlib.contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except simulator.SimulatorError as error:
        raise GaudiError(str(error)) from error


def _checked_report(name: str, job: str) -> Path:
    file = Path(name)
    writable = file if file.exists() else file.parent
    if file.is_dir() or not file.parent.is_dir() or not os.access(writable, os.W_OK):
        raise GaudiError(f"--report {name} is no file that can be written. Does its folder exist?")
    if file.suffix == ".py" or file.resolve() == Path(job).resolve():
        raise GaudiError(f"--report {name} would overwrite a script. Name a .json file.")
    if file.is_file() and not _is_a_report(file):  # It may be the job's data or flags.
        raise GaudiError(f"--report {name} would overwrite a file that is no report. Name another.")
    return file


def _is_a_report(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(12) in (b"", b'{\n  "ranks":')
    return False


def _publish(records: list[Record], file: Path | None) -> None:
    if not (records := [record for record in records if record.ending != "refused"]):
        return
    report = make_report(sorted(records, key=lambda record: record.rank))
    print(as_text(report), file=sys.stderr)
    # Under the user's own launcher, every rank gets here.
    if file and os.environ.get("RANK", "0") == "0":
        file.write_text(json.dumps(report, indent=2) + "\n")
