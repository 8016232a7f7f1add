"""Real tokens a second of `gaudi-ext train`, beside the stock Trainer padded to max_length.

Runs on the CPU, on the paragraphs of the Python manual. Writes a section of docs/data.md.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from report import publish, table

from optimum_gaudi_ext import GaudiTrainingArguments  # isort: skip
import torch
import transformers

from optimum_gaudi_ext.finetune.data.reading import open_data, python_manual
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.preparation import Preparation

MODEL = "distilbert/distilgpt2"
ROWS_A_BATCH = {128: 4, 256: 2, 512: 1}
ROUNDS, STEPS = 7, 2  # A round's first step is not timed.


def paragraphs():
    return [part for topic in python_manual() for part in topic.split("\n\n") if part.strip()]


def stock(length, flags):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    options = {"padding": "max_length", "truncation": True, "max_length": length}
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        transformers.TrainingArguments(**flags),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [dict(tokenizer(text + tokenizer.eos_token, **options)) for text in paragraphs()],
    )


def ours(length, flags):
    path = Path(flags["output_dir"], "paragraphs.json")
    path.write_text(json.dumps([{"text": text} for text in paragraphs()]))
    # With evaluation data nothing is held out, so both train on the same records.
    job = Job(model=MODEL, data=(str(path),), eval_data=(str(path),), max_length=length)
    return Preparation(
        job, open_data(job), GaudiTrainingArguments(**flags), lambda _: None
    ).trainer()


class Clock(transformers.TrainerCallback):
    """From one step's end to the next one's, so with the loading of its batch."""

    def __init__(self):
        self.seconds, self._last = [], None

    def on_step_end(self, args, state, control, **_):
        now = time.process_time()
        if state.global_step > 1:
            self.seconds.append(now - self._last)
        self._last = now


def compare(length, folder):
    flags = {"output_dir": folder, "max_steps": STEPS, "save_strategy": "no", "use_cpu": True}
    flags |= {"per_device_train_batch_size": ROWS_A_BATCH[length], "disable_tqdm": True}
    trainers = {make: make(length, flags) for make in (stock, ours)}
    clocks = {make: Clock() for make in trainers}
    for make, trainer in trainers.items():
        trainer.add_callback(clocks[make])
    for trainer in [*trainers.values()] * ROUNDS:
        trainer.train()

    shares, speeds = [], []
    for make, trainer in trainers.items():
        masks = [batch["attention_mask"] for batch in trainer.get_train_dataloader()]
        real = sum(mask.sum().item() for mask in masks)
        shares.append(f"{real / sum(mask.numel() for mask in masks):.0%}")
        speeds.append(real / len(masks) / statistics.median(clocks[make].seconds))
    return [length, *shares, *(f"{speed:.0f}" for speed in speeds), f"{speeds[1] / speeds[0]:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [compare(length, scratch) for length in ROWS_A_BATCH]
    header = ["`--max_length`", "Real tokens, stock", "Ours", "Real tokens a second, stock"]
    text = table([*header, "Ours", "Ratio"], rows)
    text += f"\n\n{len(paragraphs()):,} paragraphs. Transformers {transformers.__version__}."
    print(text)
    publish("speed", text, "data.md")
