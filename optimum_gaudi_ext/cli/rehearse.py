"""`gaudi-ext rehearse (script.py | train) [flags]`."""

import argparse
import sys

from optimum_gaudi_ext import simulator
from optimum_gaudi_ext.cli import run, train
from optimum_gaudi_ext.planning.messages import GaudiError


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="gaudi-ext rehearse",
        description="Run a job on a simulated Gaudi: real hpu:0 tensors, on this machine's CPU. "
        "It shows that the job runs, not how fast. It never takes a card.",
    )
    parser.add_argument("job", help="a Python file, or `train` for `gaudi-ext train`")
    parser.add_argument("flags", nargs="*", default=[], help="passed to the job as they are")
    job = parser.parse_args(argv[:1]).job
    script = None if job == "train" else run.checked_script(job)
    try:
        simulator.activate()
    except simulator.SimulatorError as error:
        raise GaudiError(str(error)) from error

    print("Rehearsing on a SIMULATED Gaudi. No card is used.", file=sys.stderr)
    try:
        if script is None:
            train.main(argv[1:])
        else:
            run.run_script(script, argv[1:])
    except SystemExit as stop:
        if not stop.code and not {"-h", "--help"} & set(argv):
            _print_counts()
        raise
    _print_counts()


def _print_counts() -> None:
    counts = simulator.read_counts()
    if "habana_frameworks.torch" not in sys.modules:
        summary = (
            "Nothing ran on the simulated Gaudi. A script that builds no GaudiTrainingArguments "
            "needs PT_HPU_AUTOLOAD=1 to find it."
        )
    else:
        summary = (
            f"Counted on the simulated Gaudi: {counts.operators:,} operators, "
            f"{counts.host_reads:,} host reads, {counts.graph_cuts:,} graph cuts, "
            f"{counts.distinct_graphs:,} distinct graphs. These say nothing of speed on a card."
        )
    print(summary, file=sys.stderr)
