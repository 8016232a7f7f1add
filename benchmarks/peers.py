"""Us, the stock Trainer and optimum-habana, in compile and lazy mode, in one go.

With the Gaudi SDK installed it prints tokens a second on the card. Without, it counts on the
simulator and writes the tables of docs/performance.md.
"""

import argparse
import importlib.util
import itertools
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
SYSTEMS = ["stock", "optimum-habana", "ours"]
# What the peers need to run at all. No run may find another's compiled graphs.
PEER_VARIABLES = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_AUTOLOAD": "1", "USE_HUB_KERNELS": "0"}
NO_RECIPE_CACHE = {"PT_HPU_RECIPE_CACHE_CONFIG": ",false,1024"}


def measure(options, environment, *flags, script="workload.py"):
    python = options.peer_python if "optimum-habana" in flags else sys.executable
    path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT)]))
    variables = {**environment, **NO_RECIPE_CACHE, "PYTHONPATH": path}
    if {"stock", "optimum-habana"} & set(flags):
        variables |= PEER_VARIABLES | ({"PT_HPU_LAZY_MODE": "0"} if "compiled" in flags else {})
    print("Running", *flags, file=sys.stderr)
    command = [python, str(ROOT / "benchmarks" / script), *flags, "--steps", str(options.steps)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        print(result.stderr[-3000:], file=sys.stderr)
        return None
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith('{"')))


def every_run(*flags):
    for (model, lengths), (name, system) in itertools.product(CASES, CONTENDERS.items()):
        if lengths == "variable" or "--buckets" not in system:
            yield [model, lengths, name], [*flags, "--model", model, "--lengths", lengths, *system]


def count_each(options, runs, script="workload.py"):
    """Two at a time, as counts don't depend on what else runs."""
    cases, commands = zip(*runs, strict=True)
    environment = {**simulator.environment(), "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(2) as pool:
        found = list(
            pool.map(lambda flags: measure(options, environment, *flags, script=script), commands)
        )
    if not all(found):
        raise SystemExit("A run failed, so its table is not written.")
    return list(zip(cases, found, strict=True))


def on_a_card(options):
    rows = [
        [*case, *([f"{found[key]:,.0f}" for key in ("cold", "warm")] if found else ["failed"] * 2)]
        for case, flags in every_run("tokens", "--size", options.size)
        for found in [measure(options, dict(os.environ), *flags)]
    ]
    header = ["Model", "Lengths", "Trainer", "Tokens a second, with compiling", "Once compiled"]
    print(
        f"SDK {version('habana-torch-plugin')}, torch {version('torch')}\n\n{table(header, rows)}"
    )


def on_the_simulator(options):
    for name, make in TABLES.items():
        if name in options.tables:
            print(text := make(options))
            publish(name, text)


def compile_mode(options):
    kinds = {"plain": [], "LoRA, checkpointing": ["--lora"]}
    common = ["compiled", "--lengths", "fixed"]
    runs = count_each(
        options,
        (
            ([model, kind, system], [*common, "--model", model, "--system", system, *kinds[kind]])
            for model, kind, system in itertools.product(["Llama", "Mixtral"], kinds, SYSTEMS)
        ),
    )
    columns = {"breaks": "Graph breaks", "graphs": "Compiled graphs"}
    columns |= {"operators": "Operators per step", "outside": "Of those, outside a graph"}
    rows = [[*case, *map(found.get, columns)] for case, found in runs]
    checks = [found["graphs_before"] for case, found in runs if case[2] == "ours"]
    return (
        f"{table(['Model', 'Training', 'Trainer', *columns.values()], rows)}\n\n"
        f"Before `train()`, our kernel check compiles {min(checks)} to {max(checks)} graphs."
    )


def host_time(options):
    flags = ["cpu", "--model", "Llama", "--lengths", "fixed", "--size", "least"]
    if not (cpu := measure(options, {**os.environ, "OMP_NUM_THREADS": "1"}, *flags)):
        raise SystemExit("The run failed, so nothing is written.")
    return (
        f"On a plain CPU, our step takes {cpu['median']:.3f} times the CPU time of the stock "
        f"Trainer's. Each third of the pairs by itself gave {cpu['low']:.3f} to {cpu['high']:.3f}."
    )


def lazy_mode(options):
    runs = count_each(options, every_run("count"))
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
    return (
        f"{table(['Model', 'Lengths', 'Trainer', *counted], rows)}\n\n"
        f"Before `train()`, our kernel check adds {min(checks)} to {max(checks)} graphs.\n\n"
        f"{options.steps} steps. Transformers {version('transformers')}, torch {version('torch')}, "
        f"{platform.machine()} with {os.cpu_count()} cores."
    )


def post_training(options):
    cases = list(itertools.product(["SFT", "DPO", "GRPO"], ["stock", "ours"]))
    cases += [("generate", system) for system in SYSTEMS]
    runs, rows = (([kind, system], [kind, "--system", system]) for kind, system in cases), []
    for (kind, system), found in count_each(options, runs, "post_training.py"):
        late = "" if found["late"] is None else found["late"]
        rows.append([kind, system, f"{found['reads']:.3g}", found["graphs"], late])
    header = ["Job", "Classes", "Host reads per step or call", "Distinct graphs"]
    return table([*header, "Of those, in the last 10 steps"], rows)


TABLES = {
    "compile": compile_mode,
    "peers": lazy_mode,
    "post-training": post_training,
    "host": host_time,
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of optimum-habana's environment")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--size", choices=["tiny", "full"], default="full", help="on a card")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="to write")
    run = on_a_card if importlib.util.find_spec("habana_frameworks") else on_the_simulator
    run(parser.parse_args())
