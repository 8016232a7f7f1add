"""`gaudi-ext estimate` beside peaks that were logged on real cards, for docs/estimate.md."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import publish, table

LLAMA = {"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 4096}
LLAMA_7B = LLAMA | {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA_70B = LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
BERT = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
BERT |= {"num_attention_heads": 16}
SWIN = {"embed_dim": 128, "depths": [2, 2, 18, 2], "num_heads": [4, 8, 16, 32]}
ZERO3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}

SHARDED = "--model 70b --deepspeed zero3.json --gradient_checkpointing"
UNFUSED = "--attn_implementation eager --skip_replacements chunked_loss"
RUNS = {  # The logged peak in GiB, and the job.
    "BERT large, all weights, 32 rows of 128": (9.98, "bert"),
    "Swin base, all weights, 64 images, HPU graphs": (18.37, "swin"),
    "Llama 2 7B, LoRA 8, 16 rows of 512": (
        75.56,
        "--model 7b --lora_rank 8 --lora_targets q_proj v_proj --max_length 512 "
        "--per_device_train_batch_size 16",
    ),
    "Llama 2 70B, LoRA 4, ZeRO-3 on 8 cards, recomputed, 10 rows of 2,048": (
        73.9,
        f"{SHARDED} --cards 8 --lora_rank 4 --lora_targets q_proj k_proj v_proj o_proj "
        "--max_length 2048 --per_device_train_batch_size 10",
    ),
    "Llama 2 70B, LoRA 8, ZeRO-3 on 4 cards, recomputed, 8 rows of 512": (
        94.59,
        f"{SHARDED} --cards 4 --lora_rank 8 --lora_targets q_proj v_proj --max_length 512 "
        "--per_device_train_batch_size 8",
    ),
}
TIMED = {
    "fits": "--model 70b --cards 8 --lora_rank 16 --fsdp full_shard --gradient_checkpointing",
    "does not": "--model 70b --cards 8 --lora_rank 16 --max_length 4096",
}


def trace_a_classifier(name, unfused):
    """The command takes language models alone, so this calls its parts."""
    from optimum_gaudi_ext import simulator

    simulator.activate()
    from optimum_gaudi_ext import GaudiTrainingArguments  # noqa: F401  # isort: skip
    import torch
    import transformers

    from optimum_gaudi_ext.cli.estimate.engines import Memory
    from optimum_gaudi_ext.cli.estimate.trace import TraceArguments, trace

    flags = {
        "bf16": True,
        "disable_tqdm": True,
        "attn_implementation": "eager" if unfused else None,
    }
    rows = {"bert": 32, "swin": 64}[name]
    arguments = TraceArguments("out", per_device_train_batch_size=rows, report_to="none", **flags)
    with torch.device("meta"):
        if name == "bert":
            model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT))
        else:
            model = transformers.SwinForImageClassification(transformers.SwinConfig(**SWIN))
    row = {"pixel_values": torch.ones(3, 224, 224)}
    if name == "bert":
        row = dict.fromkeys(("input_ids", "attention_mask"), torch.ones(128, dtype=torch.long))
    step = trace(model, arguments, row | {"labels": torch.tensor(1)})
    memory = Memory(step, 4 * model.num_parameters(), step.optimizer, step.gradients)
    print(json.dumps({"peak_gib": memory.peak / 2**30, "margin_gib": memory.margin / 2**30}))


def estimate(folder, job, unfused=False):
    command = ["-m", "optimum_gaudi_ext", "estimate", "--card", "gaudi2", "--json"]
    command += f"{job} {UNFUSED * unfused}".split()
    command = command if job.startswith("--") else [__file__, job, "unfused" * unfused]
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout[done.stdout.index(b"{") :])


def compare(folder):
    for name, (logged, job) in RUNS.items():
        cells = [name, logged]
        for found in (estimate(folder, job, unfused) for unfused in (True, False)):
            peak, margin = found["peak_gib"], found["margin_gib"]
            cells += [f"{peak:.1f} ({peak / logged:.2f})", f"{peak + margin:.1f}"]
        yield cells


def seconds(folder, job):
    start = time.monotonic()
    estimate(folder, job)
    return f"{time.monotonic() - start:.0f} s"


def main(folder):
    for name, settings in (("7b/config", LLAMA_7B), ("70b/config", LLAMA_70B), ("zero3", ZERO3)):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(settings))
    header = ["Run, in GiB on a Gaudi 2", "Logged peak", "Unfused: peak (share)", "With margin"]
    text = table([*header, "Our defaults: peak (share)", "With margin"], list(compare(folder)))
    times = (f"{seconds(folder, job)} if it {case}" for case, job in TIMED.items())
    text += f"\n\nOn one CPU core, an estimate for 70B with LoRA takes {', and '.join(times)}."
    print(text)
    publish("logged", text, "estimate.md")


if __name__ == "__main__":
    if sys.argv[1:]:
        trace_a_classifier(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
