"""Us, the stock Trainer and optimum-habana, in lazy mode, in one go.

With the Gaudi SDK installed it prints tokens a second on the card. Without, it counts on the
simulator and writes the table of docs/performance.md.
"""

import argparse
import importlib.util
import itertools
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version

from report import ROOT, publish, table

from optimum_gaudi_ext import simulator

CASES = list(itertools.product(["GPT-2", "Llama", "Mixtral"], ["fixed", "variable"]))
CONTENDERS = {
    "stock": ["--system", "stock"],
    "optimum-habana": ["--system", "optimum-habana"],
    "ours": ["--system", "ours"],
    "ours, `--shape_buckets 4`": ["--system", "ours", "--buckets", "4"],
}
# What the peers need to run in lazy mode at all. No run may find another's compiled graphs.
PEER_VARIABLES = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_AUTOLOAD": "1", "USE_HUB_KERNELS": "0"}
NO_RECIPE_CACHE = {"PT_HPU_RECIPE_CACHE_CONFIG": ",false,1024"}


def measure(options, environment, *flags):
    python = options.peer_python if "optimum-habana" in flags else sys.executable
    path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT)]))
    variables = {**environment, **NO_RECIPE_CACHE, "PYTHONPATH": path}
    if {"stock", "optimum-habana"} & set(flags):
        variables |= PEER_VARIABLES
    print("Running", *flags, file=sys.stderr)
    command = [python, str(ROOT / "benchmarks/workload.py"), *flags, "--steps", str(options.steps)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        print(result.stderr[-3000:], file=sys.stderr)
        return None
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith('{"')))


def every_run(options, environment, *flags):
    for (model, lengths), (name, system) in itertools.product(CASES, CONTENDERS.items()):
        if lengths == "variable" or "--buckets" not in system:
            case = ["--model", model, "--lengths", lengths]
            yield [model, lengths, name], measure(options, environment, *flags, *case, *system)


def on_a_card(options):
    rows = [
        [*case, *([f"{found[key]:,.0f}" for key in ("cold", "warm")] if found else ["failed"] * 2)]
        for case, found in every_run(options, dict(os.environ), "tokens", "--size", options.size)
    ]
    header = ["Model", "Lengths", "Trainer", "Tokens a second, with compiling", "Once compiled"]
    print(
        f"SDK {version('habana-torch-plugin')}, torch {version('torch')}\n\n{table(header, rows)}"
    )


def on_the_simulator(options):
    runs = list(every_run(options, simulator.environment(), "count"))
    cpu = measure(options, {**os.environ, "OMP_NUM_THREADS": "1"}, "cpu")
    trl = {
        kind: measure(options, simulator.environment(), "count", "--system", kind)
        for kind in ("SFT", "DPO")
    }
    if not all([cpu, *trl.values(), *(found for _, found in runs)]):
        raise SystemExit("A run failed, so nothing is written.")
    rows = [
        [
            *case,
            f"{found['host_reads'] / options.steps:.3f}",
            found["reads_between_logs"],
            found["distinct_graphs"],
            f"{found['operators'] / options.steps:.1f}",
            f"{found['peak'] / 2**20:.1f}",
        ]
        for case, found in runs
    ]
    counted = ["Host reads per step", "Of all reads, between logs", "Distinct graphs"]
    counted += ["Operators per step", "Peak memory, MB"]
    checks = [found["graphs_before"] for case, found in runs if case[2] == "ours"]
    text = (
        f"{table(['Model', 'Lengths', 'Trainer', *counted], rows)}\n\n"
        f"Before `train()`, our kernel check adds {min(checks)} to {max(checks)} graphs.\n\n"
        "TRL's own metrics read from the device. With GPT-2, a step makes "
        + " and ".join(
            f"{found['host_reads'] / options.steps:.1f} reads in `Gaudi{kind}Trainer`"
            for kind, found in trl.items()
        )
        + f".\n\nOn a plain CPU, our step takes {cpu['median']:.3f} times as long as the stock "
        f"Trainer's. The middle half of the pairs gave {cpu['low']:.3f} to {cpu['high']:.3f}.\n\n"
        f"{options.steps} steps. Transformers {version('transformers')}, torch {version('torch')}, "
        f"{platform.machine()} with {os.cpu_count()} cores."
    )
    print(text)
    publish("peers", text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of optimum-habana's environment")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--size", choices=["tiny", "full"], default="full", help="on a card")
    run = on_a_card if importlib.util.find_spec("habana_frameworks") else on_the_simulator
    run(parser.parse_args())
