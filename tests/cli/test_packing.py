"""Packed records train as they would alone. The oracle is plain torch, a record at a time."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

from optimum_gaudi_ext.cli.data.columns import Columns
from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.fine_tune import Run
from optimum_gaudi_ext.cli.job import Job, Lora
from optimum_gaudi_ext.cli.provenance import weights_digest
from optimum_gaudi_ext.modeling.packing import obstacle_to_packing
from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny

_generator = random.Random(0)
PAIRS = [
    ["".join(_generator.choices("abcdef ", k=_generator.randint(1, 8))) + "." for _ in range(2)]
    for _ in range(22)
]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 257}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
OTHERS = {
    "mamba": {},
    "bloom": {"n_head": 4},
    "mistral": {**HEADS, "sliding_window": 4},
    "lfm2": {**HEADS, "layer_types": ["conv", "full_attention"]},
    # Its own loss takes labels that are shifted already.
    "trocr": {"decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0},
}
LAZY = {"use_lazy_mode": True}


def build(kind):
    if kind not in OTHERS:
        # With larger weights than usual, a record's neighbours would change its loss much.
        return tiny.model(kind, vocabulary=257, initializer_range=0.2)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **OTHERS[kind]))


def make(model, lora_rank=0, said=None, **flags):
    arguments = tiny.arguments(**{**tiny.SGD, **flags})
    folder, name = "model", "pairs.json"
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
    if arguments.process_index == 0:
        model.save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
        Path(name).write_text(json.dumps(rows))
    arguments.distributed_state.wait_for_everyone()
    lora = Lora(lora_rank) if lora_rank else None
    job = Job(folder, Data([name], Columns()), Data([name], Columns()), 32, lora, given=flags)
    return Run(job, arguments, say=([] if said is None else said).append).trainer()


def loss_of_each_alone(model):
    tokenizer, total, count = tiny.byte_tokenizer(), 0, 0
    for prompt, completion in PAIRS:
        tokens = torch.tensor(tokenizer(prompt + completion + "<end>")["input_ids"])
        logits = model(input_ids=tokens[None]).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")
        count += len(logits)
    return total / count


def check(kind, packed=True, **flags):
    """One step of SGD on all the data."""
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 32)
    trainer = make(build(kind), said=(said := []), max_steps=1, **{**sizes, **flags})
    assert (len(trainer.train_dataset) < len(PAIRS) / 2) == packed
    assert any("not packed" in str(line) for line in said) != packed
    found = tiny.outcome(trainer)

    oracle = build(kind)
    (loss := loss_of_each_alone(oracle)).backward()
    torch.optim.SGD(oracle.parameters(), tiny.SGD["learning_rate"]).step()
    assert found["losses"].item() == pytest.approx(loss.item(), abs=1e-4)
    tiny.assert_same(found["weights"], dict(oracle.state_dict()), tolerance=1e-5)
    return trainer, oracle


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "flags", [{}, {"attn_implementation": "eager", "gradient_checkpointing": True}], ids=str
)
def test_on_the_cpu(kind, flags):
    trainer, oracle = check(kind, **flags)
    expected = loss_of_each_alone(oracle).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt2", LAZY),
        ("llama", LAZY),
        ("llama", {**LAZY, "use_hpu_graphs_for_training": True, "shape_buckets": 2}),
        ("llama", {**LAZY, "flash_attention_causal_mask": True, "packed": False}),
        pytest.param("llama", {"torch_compile": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_on_the_hpu(kind, flags):
    check(kind, **flags)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize(
    "flags",
    [
        LAZY,
        {**LAZY, "context_parallel_size": 2},
        pytest.param({"fsdp": "full_shard"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_on_two_ranks(flags):
    check("llama", **flags)


@pytest.mark.long
@pytest.mark.without_sdk(ranks=2, env={"DS_ACCELERATOR": "cpu"})
def test_under_zero3_where_no_rank_has_the_weights_for_a_test_batch():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile C++.
    expected = loss_of_each_alone(model := build("llama")).item()
    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
    flags = {"optim": "adamw_torch", "per_device_train_batch_size": 32, "max_steps": 1}
    trainer = make(model, use_cpu=True, deepspeed=config, **flags)
    assert len(trainer.train_dataset) < len(PAIRS) / 2
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
@pytest.mark.without_sdk(ranks=2, env={"DS_ACCELERATOR": "cpu"})
def test_under_zero3_an_adapters_base_is_known_by_its_whole_weights():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    expected = weights_digest(model := build("llama"))
    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
    flags = {"optim": "adamw_torch", "max_steps": 1}
    trainer = make(model, lora_rank=2, use_cpu=True, deepspeed=config, **flags)
    trainer.train()
    assert trainer.state.stateful_callbacks["gaudi-ext train"]["base"] == expected


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_that_cannot_keep_records_apart_gets_buckets(kind):
    assert check(kind, packed=False)[0].args.shape_buckets == 4


def test_a_model_that_drops_the_mask_is_found_out_on_a_test_batch():
    model = build("llama")
    assert obstacle_to_packing(model, 32, can_run=True) is None
    model.model.register_forward_pre_hook(
        lambda _, args, given: (args, {**given, "attention_mask": None, "position_ids": None}),
        with_kwargs=True,
    )
    assert "on a test batch" in obstacle_to_packing(model, 32, can_run=True)


def test_under_lora():
    trainer = make(build("llama"), lora_rank=2, per_device_eval_batch_size=32)
    expected = loss_of_each_alone(build("llama")).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_steps_read_nothing_and_soon_meet_no_new_graph(kind):
    counts = []

    class Watch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.append(read_counts())

    trainer = make(build(kind), max_steps=12, logging_steps=99, **LAZY)
    trainer.add_callback(Watch())
    trainer.train()
    assert len({count.host_reads for count in counts}) == 1
    assert (
        counts[-1].distinct_graphs
        == counts[len(trainer.get_train_dataloader()) + 1].distinct_graphs
    )
    assert counts[-1].distinct_graphs - counts[0].distinct_graphs <= 6  # After the kernels' check.
