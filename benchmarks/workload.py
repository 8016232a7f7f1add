"""One measured run, in a process of its own. Prints one line of JSON.

It also runs in optimum-habana's environment, so each library is imported only where it is used.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import multiprocessing
import operator
import os
import random
import statistics
import sys
import tempfile
import time
from unittest import mock

LOG_EVERY = 10
COMPILED_STEPS = 4
CPU_PAIRS, CPU_TURNS = 9, 20
SIZES = {
    "least": {"layers": 2, "width": 32, "heads": 4, "vocabulary": 64, "longest": 16, "batch": 4},
    "tiny": {"layers": 2, "width": 64, "heads": 4, "vocabulary": 512, "longest": 128, "batch": 4},
    "full": {
        "layers": 12,
        "width": 768,
        "heads": 12,
        "vocabulary": 50304,
        "longest": 512,
        "batch": 8,
    },
}


def make_model(kind, size):
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {
        "vocab_size": size["vocabulary"],
        "hidden_size": size["width"],
        "num_hidden_layers": size["layers"],
        "num_attention_heads": size["heads"],
        "max_position_embeddings": size["longest"],
        "bos_token_id": 0,
        "eos_token_id": 0,
        "use_cache": False,
    }
    if kind == "GPT-2":
        config = transformers.GPT2Config(**shape)
    else:
        wider = {"intermediate_size": 3 * size["width"], "num_key_value_heads": size["heads"] // 2}
        experts = {"num_local_experts": 8, "num_experts_per_tok": 2} if kind == "Mixtral" else {}
        config = getattr(transformers, f"{kind}Config")(**shape, **wider, **experts)
    return transformers.AutoModelForCausalLM.from_config(config)


def make_records(lengths, size, steps):
    generator, longest = random.Random(0), size["longest"]
    return [
        {"input_ids": generator.choices(range(1, size["vocabulary"]), k=length)}
        for _ in range(steps * size["batch"])
        for length in [longest if lengths == "fixed" else generator.randint(longest // 8, longest)]
    ]


def collate(records):
    import torch

    tokens = [torch.tensor(record["input_ids"]) for record in records]
    ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    mask = ids != 0
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def make_trainer(system, options, size, on_hpu):
    # Under autocast, optimum-habana's Mixtral hands the SDK's kernels mixed dtypes.
    pure_bf16 = on_hpu and options.model == "Mixtral"
    flags = {
        "output_dir": options.folder,
        "max_steps": options.steps,
        "per_device_train_batch_size": size["batch"],
        "logging_steps": LOG_EVERY,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": on_hpu and not pure_bf16,
    }
    if compiles := options.measure == "compiled":
        flags |= {"torch_compile": True, "torch_compile_backend": "hpu_backend"}
    if options.lora:  # PyTorch's recommended kind, which is not the default of Transformers 4.
        flags["gradient_checkpointing"] = True
        flags["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    gaudi, extra = {"use_habana": True, "use_lazy_mode": not compiles} if on_hpu else {}, {}
    if system == "stock":
        from transformers import Trainer, TrainingArguments

        args = TrainingArguments(**flags)
    elif system == "optimum-habana":
        stand_in_for_torchvision()
        from optimum.habana import GaudiConfig, GaudiTrainingArguments
        from optimum.habana import GaudiTrainer as Trainer

        args = GaudiTrainingArguments(**flags, **gaudi)
        extra = {"gaudi_config": GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)}
    else:
        from optimum_gaudi_ext import GaudiTrainer as Trainer
        from optimum_gaudi_ext import GaudiTrainingArguments

        ours = {"shape_buckets": options.buckets, "pure_bf16": pure_bf16}
        args = GaudiTrainingArguments(**flags, **gaudi, **ours)
    records = make_records(options.lengths, size, options.steps)
    model = make_model(options.model, size)
    model = model.bfloat16() if pure_bf16 else model
    if system == "stock" and options.model == "Mixtral":
        model.set_experts_implementation("eager")  # The default needs operators that a card lacks.
    if options.lora:
        import peft

        adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=not pure_bf16)
    return Trainer(model=model, args=args, train_dataset=records, data_collator=collate, **extra)


def stand_in_for_torchvision():
    """optimum-habana imports it without declaring it. No text model uses it."""
    if importlib.util.find_spec("torchvision") is None:
        importlib.import_module("transformers.utils")  # First, so that it sees none.
        for name in ("", ".transforms", ".transforms.v2", ".transforms.functional"):
            sys.modules[f"torchvision{name}"] = mock.MagicMock(__spec__=mock.Mock())


def watch(trainer, on_begin=None, on_end=None):
    from transformers import TrainerCallback

    hooks = {"on_step_begin": on_begin, "on_step_end": on_end}
    methods = {name: lambda *_, f=f, **__: f() and None for name, f in hooks.items() if f}
    trainer.add_callback(type("Watch", (TrainerCallback,), methods)())


def count(options, size):
    from optimum_gaudi_ext.simulator import read_counts

    trainer, starts = make_trainer(options.system, options, size, on_hpu=True), []
    watch(trainer, on_begin=lambda: starts.append(read_counts().host_reads))
    import torch

    torch.hpu.reset_peak_memory_stats()
    before = dataclasses.asdict(read_counts())
    trainer.train()
    assert trainer.model.device.type == "hpu"
    totals = {name: n - before[name] for name, n in dataclasses.asdict(read_counts()).items()}
    unlogged = [step for step in range(1, len(starts)) if step % LOG_EVERY]
    totals |= {"peak": torch.hpu.max_memory_allocated(), "graphs_before": before["distinct_graphs"]}
    return {**totals, "reads_between_logs": sum(starts[s] - starts[s - 1] for s in unlogged)}


def count_compiled(options, size):
    """Operators are those of the last step, which neither compiles nor logs."""
    from optimum_gaudi_ext.simulator import read_counts

    options.steps, ends = COMPILED_STEPS, []
    trainer = make_trainer(options.system, options, size, on_hpu=True)
    watch(trainer, on_end=lambda: ends.append(read_counts()))
    from torch._dynamo.utils import counters

    counters.clear()
    before = read_counts().compiled_graphs
    trainer.train()
    operators = ends[-1].operators - ends[-2].operators
    return {
        "breaks": sum(counters["graph_break"].values()) + sum(counters["unimplemented"].values()),
        "graphs": ends[-1].compiled_graphs - before,
        "graphs_before": before,
        "operators": operators,
        "outside": operators - (ends[-1].compiled_operators - ends[-2].compiled_operators),
    }


def time_tokens(options, size):
    """Real tokens a second over one epoch: compiling for new shapes is part of the cost."""
    trainer = make_trainer(options.system, options, size, on_hpu=True)
    import torch

    start = time.perf_counter()
    trainer.train()
    torch.hpu.synchronize()
    middle = time.perf_counter()
    trainer.train()  # The same batches again, all compiled by now.
    torch.hpu.synchronize()
    tokens = sum(len(record["input_ids"]) for record in trainer.train_dataset)
    return {"cold": tokens / (middle - start), "warm": tokens / (time.perf_counter() - middle)}


def compare_on_cpu(options, size):
    """Our CPU time over stock's. Two runs take short turns on one core, and share its drift."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    systems, options.steps = ["stock", "ours"], 1
    for system in systems:  # For the imports.
        make_trainer(system, options, size, on_hpu=False).train()
    options.steps, pairs = (CPU_TURNS + 1) * LOG_EVERY, []
    for _ in range(CPU_PAIRS):
        systems.reverse()
        pipes = {system: in_turns(system, options, size) for system in systems}
        seconds = {system: [] for system in systems}
        for _, (system, pipe) in itertools.product(range(CPU_TURNS + 1), pipes.items()):
            pipe.send("go")
            seconds[system].append(pipe.recv())
        for process in multiprocessing.active_children():
            process.kill()
            process.join()
        ratios = list(map(operator.truediv, seconds["ours"], seconds["stock"]))
        pairs.append(statistics.median(ratios[1:]))  # The first turn builds the trainer.
    thirds = [statistics.median(pairs[first::3]) for first in range(3)]
    return {"median": statistics.median(pairs), "low": min(thirds), "high": max(thirds)}


def in_turns(system, options, size):
    """A pipe to a run that waits for each turn of a log's steps, and answers with its CPU time."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        def end_step():
            nonlocal start
            if trainer.state.global_step % LOG_EVERY == 0:
                theirs.send(time.process_time() - start)
                theirs.recv()
                start = time.process_time()

        theirs.recv()
        start, trainer = time.process_time(), make_trainer(system, options, size, on_hpu=False)
        watch(trainer, on_end=end_step)
        trainer.train()

    multiprocessing.get_context("fork").Process(target=run, daemon=True).start()
    theirs.close()
    return ours


if __name__ == "__main__":
    measures = {"count": count, "compiled": count_compiled}
    measures |= {"tokens": time_tokens, "cpu": compare_on_cpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--system", choices=["stock", "optimum-habana", "ours"])
    parser.add_argument("--model", choices=["GPT-2", "Llama", "Mixtral"], default="GPT-2")
    parser.add_argument("--lengths", choices=["fixed", "variable"], default="variable")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--buckets", type=int, default=0)
    parser.add_argument("--lora", action="store_true", help="and gradient checkpointing")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as options.folder:
        print(json.dumps(measures[options.measure](options, SIZES[options.size])))
