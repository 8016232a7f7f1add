"""The time and memory of a save, beside the stock Trainer's save followed by a sync to disk."""

import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import transformers
from report import publish, table

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments

WIDTHS = (288, 928)  # For checkpoints of about 50 MB and 500 MB.
ROUNDS, SAVES = 3, 5
SYSTEMS = {
    "stock": (transformers.Trainer, transformers.TrainingArguments),
    "ours": (GaudiTrainer, GaudiTrainingArguments),
}


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, syncs):
        self.syncs, self.seconds, self.memory = syncs, [], []

    def on_step_end(self, *_, **__):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self.resident, self.start = megabytes("VmRSS"), time.perf_counter()

    def on_save(self, args, state, *_, **__):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        for path in (*folder.iterdir(), folder, folder.parent) if self.syncs else ():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        self.seconds.append(time.perf_counter() - self.start)
        self.memory.append(megabytes("VmHWM") - self.resident)
        self.size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def train(system, width, watch):
    trainer, arguments = SYSTEMS[system]
    folder = tempfile.mkdtemp(dir=".")  # Not the temporary folder, which may be in memory.
    flags = {"max_steps": SAVES, "save_steps": 1, "save_total_limit": 1, "use_cpu": True}
    args = arguments(folder, **flags, disable_tqdm=True, per_device_train_batch_size=1)
    config = transformers.GPT2Config(
        vocab_size=512, n_positions=8, n_embd=width, n_layer=4, n_head=4
    )
    records = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * SAVES
    model = transformers.GPT2LMHeadModel(config)
    try:
        trainer(model, args, train_dataset=records, callbacks=[watch]).train()
    finally:
        shutil.rmtree(folder)
    os.sync()


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for width in WIDTHS:
        watches = {system: Stopwatch(syncs=system == "stock") for system in SYSTEMS}
        for _ in range(ROUNDS):
            for system, watch in watches.items():
                train(system, width, watch)
        stock, ours = (statistics.median(watch.seconds) for watch in watches.values())
        memory = [f"{max(watch.memory):.0f} MB" for watch in watches.values()]
        size = f"{watches['ours'].size:.0f} MB"
        rows.append([size, f"{stock:.3f} s", f"{ours:.3f} s", f"{ours / stock:.2f}", *memory])
    header = ["Checkpoint", "Stock and a sync", "Ours", "Ratio", "Stock's memory", "Our memory"]
    print(text := table(header, rows))
    publish("cost", text, "checkpoints.md")


if __name__ == "__main__":
    main()
