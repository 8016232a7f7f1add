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


def measure(options, environment, *flags, script="workload.py"):
    python = options.peer_python if "optimum-habana" in flags else sys.executable
    path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT)]))
    variables = {**environment, **NO_RECIPE_CACHE, "PYTHONPATH": path}
    if {"stock", "optimum-habana"} & set(flags):
        variables |= PEER_VARIABLES
    print("Running", *flags, file=sys.stderr)
    command = [python, str(ROOT / "benchmarks" / script), *flags, "--steps", str(options.steps)]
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
    if not all([cpu, *(found for _, found in runs)]):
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
        f"On a plain CPU, our step takes {cpu['median']:.3f} times as long as the stock "
        f"Trainer's. The middle half of the pairs gave {cpu['low']:.3f} to {cpu['high']:.3f}.\n\n"
        f"{options.steps} steps. Transformers {version('transformers')}, torch {version('torch')}, "
        f"{platform.machine()} with {os.cpu_count()} cores."
    )
    print(text)
    publish("peers", text)
    post_training(options)


def post_training(options):
    cases = list(itertools.product(["SFT", "DPO", "GRPO"], ["stock", "ours"]))
    cases += [("generate", system) for system in ("stock", "optimum-habana", "ours")]
    rows = []
    for kind, system in cases:
        flags = (kind, "--system", system)
        found = measure(options, simulator.environment(), *flags, script="post_training.py")
        if not found:
            raise SystemExit("A run failed, so nothing is written.")
        late = "" if found["late"] is None else found["late"]
        rows.append([kind, system, f"{found['reads']:.3g}", found["graphs"], late])
    header = ["Job", "Classes", "Host reads per step or call", "Distinct graphs"]
    print(text := table([*header, "Of those, in the last 10 steps"], rows))
    publish("post-training", text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of optimum-habana's environment")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--size", choices=["tiny", "full"], default="full", help="on a card")
    run = on_a_card if importlib.util.find_spec("habana_frameworks") else on_the_simulator
    run(parser.parse_args())
