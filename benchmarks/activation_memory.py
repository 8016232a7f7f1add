"""Peak activation memory per rank with --context_parallel_size 2, beside one process's.

Measured on the simulator's allocator. Writes a section of docs/distributed.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile

from report import publish, table

LENGTH = 4096
SHAPE = {"layers": 4, "width": 128, "heads": 4, "vocabulary": 512, "longest": LENGTH}


def measure_here(size):
    from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments  # isort: skip
    import torch
    from workload import make_model

    from tests.support.counting import InSteps

    with tempfile.TemporaryDirectory() as folder:
        flags = {"max_steps": 2, "per_device_train_batch_size": 1, "save_strategy": "no"}
        args = GaudiTrainingArguments(folder, context_parallel_size=size, **flags)
        tokens = torch.arange(LENGTH) % SHAPE["vocabulary"]
        records = [{"input_ids": tokens, "labels": tokens}] * 2
        trainer = GaudiTrainer(make_model("Llama", SHAPE), args, train_dataset=records)
        counted = InSteps(trainer)
        trainer.train()
    print("\n" + json.dumps({"peak": counted.peaks[-1]}))


def measure(size):
    from optimum_gaudi_ext import simulator

    launch = [sys.executable, "-m", "optimum_gaudi_ext", "run", "--cards", str(size)]
    output = subprocess.check_output(
        [*launch, __file__, "--size", str(size)], env=simulator.environment(), text=True
    )
    return max(json.loads(line)["peak"] for line in output.splitlines() if line.startswith('{"'))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="be one rank of such a run")
    if size := parser.parse_args().size:
        measure_here(size)
    else:
        peaks = {size: measure(size) for size in (1, 2)}
        rows = [
            [n, f"{peak / 2**20:.0f} MB", f"{peak / peaks[1]:.2f}"] for n, peak in peaks.items()
        ]
        print(text := table(["`--context_parallel_size`", "Peak per rank", "Ratio"], rows))
        publish("memory", text, "distributed.md")
