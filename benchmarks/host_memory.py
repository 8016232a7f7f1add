"""Host memory of `gaudi-ext train` with a model that is stored in bf16, for docs/train.md."""

import subprocess
import sys
import tempfile
from pathlib import Path

from report import publish, table
from train_memory import TRAIN, peak

SIZES = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12}
JOB = "--data a.txt --max_length 8 --max_steps 1 --per_device_train_batch_size 1 --sample_length 2"
LOAD = "import sys, transformers as t; m = t.AutoModelForCausalLM.from_pretrained(sys.argv[2])"
COMMANDS = {
    "`from_pretrained` alone, with each weight read": [
        "-c",
        f"{LOAD}; [w.max() for w in m.parameters()]",
    ],
    "LoRA in bf16": "--lora_rank 8 --dtype bf16",
    "LoRA in bf16, with `--merge`": "--lora_rank 8 --dtype bf16 --merge",
    "LoRA with `--dtype fp32`": "--lora_rank 8 --dtype fp32",
}


def prepare(folder):
    """In a process of its own: a child's peak counts what its parent held."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    for name, sizes in (("small", small), ("large", SIZES)):
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=24, vocab_size=len(tokenizer))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "a.txt").write_text("one two three four five six seven " * 4)


def copies(command, folder):
    """Beyond the same command's peak with a model of next to no size."""
    start = [sys.executable, *command] if isinstance(command, list) else None
    words = start or [*TRAIN, *f"{JOB} {command}".split()]
    small, large = (
        int(peak([*words, "--model", n], folder).split()[0]) for n in ("small", "large")
    )
    stored = (folder / "large" / "model.safetensors").stat().st_size / 10**6
    return f"{large - small:,} MB", f"{(large - small) / stored:.2f}"


if __name__ == "__main__":
    if sys.argv[1:]:
        prepare(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            subprocess.run([sys.executable, __file__, name], check=True)
            rows = [[job, *copies(command, Path(name))] for job, command in COMMANDS.items()]
        print(text := table(["Job", "Peak host memory", "Copies of the stored weights"], rows))
        publish("host", text, "train.md")
