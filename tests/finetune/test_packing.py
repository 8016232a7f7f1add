"""Packed records train as they would alone. The oracle is plain torch, a record at a time."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    TrainerCallback,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from optimum_gaudi_ext.finetune.data.reading import open_data
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.model.stored_weights import weights_digest
from optimum_gaudi_ext.finetune.preparation import Preparation
from optimum_gaudi_ext.modeling.packing import (
    keep_records_apart,
    obstacle_to_packing,
    short_windows,
)
from optimum_gaudi_ext.modeling.versions import TRANSFORMERS_RELEASE
from optimum_gaudi_ext.simulator import read_counts
from tests.support import architectures, tiny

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
    "lfm2": {**HEADS, "layer_types": ["conv", "full_attention"]},
    # Its own loss takes labels that are shifted already.
    "trocr": {"decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0},
}
LAZY = {"use_lazy_mode": True}
COMPILES = pytest.mark.long(reason="compiles a model, and checks its kernels")
WINDOW = {"sliding_window": 3}  # Most records are longer.
WINDOWED = {
    **dict.fromkeys(("gemma2", "gemma4", "gpt_oss", "cohere2", "olmo3"), WINDOW),
    "mistral": {**WINDOW, "num_hidden_layers": 2},
    "gemma3": {
        **WINDOW,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": {
        **WINDOW,
        "use_sliding_window": True,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
    },
    "llama4": {"attention_chunk_size": 3},
}


def windowed(kind):
    """As published, with its towers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(architectures.SMALL, r"(unpadded_)?vocab_size(_per_layer_input)?", 257)
        model = architectures.published(kind)
    model.config.get_text_config().update({**WINDOWED[kind], "initializer_range": 0.1})
    torch.manual_seed(0)
    return type(model)(model.config)


def build(kind):
    if kind in WINDOWED:
        return windowed(kind)
    if kind not in OTHERS:
        # With larger weights than usual, a record's neighbours would change its loss much.
        return tiny.model(kind, vocabulary=257, initializer_range=0.2)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **OTHERS[kind]))


def make(model, lora_rank=0, said=None, **flags):
    arguments = tiny.arguments(**{**tiny.SGD, **flags})
    folder, name = "model", "pairs.json"
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
    if arguments.process_index == 0:
        model.save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
        Path(name).write_text(json.dumps(records))
    arguments.distributed_state.wait_for_everyone()
    data = {"data": (name,), "eval_data": (name,), "max_length": 32}
    job = Job(model=folder, **data, lora_rank=lora_rank, training=flags)
    return Preparation(
        job, open_data(job), arguments, ([] if said is None else said).append
    ).trainer()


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
    tiny.arguments(**flags)  # Before the model's module loads the SDK.
    trainer = make(build(kind), said=(said := []), max_steps=1, **{**sizes, **flags})
    assert (len(trainer.train_dataset) < len(PAIRS) / 2) == packed
    assert any("not packed" in str(line) for line in said) != packed
    found = tiny.outcome(trainer)

    oracle = LanguageModel("model").load(torch.float32) if kind in WINDOWED else build(kind)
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


@pytest.mark.parametrize("kind", [kind for kind in WINDOWED if kind not in ("gemma3", "mistral")])
def test_a_model_with_a_window_is_packed(kind):
    """The two others are in `test_on_the_hpu`."""
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip("this release of Transformers lacks the model")
    # Transformers 5.3 counts Llama 4's chunks from the start of a row.
    check(kind, packed=kind != "llama4" or TRANSFORMERS_RELEASE >= (5, 4))


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt2", LAZY),
        ("llama", LAZY),
        ("llama", {**LAZY, "use_hpu_graphs_for_training": True, "shape_buckets": 2}),
        ("llama", {**LAZY, "flash_attention_causal_mask": True, "packed": False}),
        ("gemma3", LAZY),
        ("mistral", {"attn_implementation": "eager", "gradient_checkpointing": True}),
        *(
            pytest.param(kind, {"torch_compile": True}, marks=COMPILES)
            for kind in ("llama", "gemma3", "gpt_oss", "llama4")
        ),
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
        {"fsdp": "full_shard"},
    ],
    ids=str,
)
def test_on_two_ranks(flags):
    check("llama", **flags)


@pytest.mark.long(reason="each of two ranks imports, builds and trains a published model")
@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("flags", [{"context_parallel_size": 2}, {"fsdp": "full_shard"}], ids=str)
def test_a_window_on_two_ranks(flags):
    check("gemma2" if "fsdp" in flags else "olmo3", **flags)


@pytest.mark.long(reason="each of two ranks imports DeepSpeed and starts its engine")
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


@pytest.mark.long(reason="each of two ranks imports DeepSpeed and starts its engine")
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


def error_when_packed(model):
    tokens, lengths = torch.arange(3, 27)[None], [5, 13, 6]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    with torch.no_grad():
        alone = torch.cat(
            [model(input_ids=one, use_cache=False).logits for one in tokens.split(lengths, 1)], 1
        )
        with keep_records_apart(model):
            packed = model(input_ids=tokens, position_ids=positions).logits
    return (packed - alone).norm() / alone.norm()


def test_a_window_that_the_model_ignores_is_not_applied():
    assert error_when_packed(tiny.model("llama", **WINDOW)) < 1e-5


def test_llama_4_is_not_packed_in_rows_where_it_scales_attention_by_the_place():
    model = architectures.build("llama4_text", floor_scale=24)
    assert obstacle_to_packing(model, 24, can_run=True) is None
    model = architectures.build("llama4_text", floor_scale=8)
    assert error_when_packed(model) > 1e-5
    assert "scales attention" in obstacle_to_packing(model, 24, can_run=False)


@pytest.mark.long(reason="imports and runs each of about 150 architectures")
def test_each_model_that_is_packed_is_exact_where_no_test_batch_can_run():
    exact, wrong = [], []
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = architectures.published(kind).eval()
            model(input_ids=torch.arange(3, 9)[None])
        except Exception:  # It can't be shrunk, or is no model of text alone.
            continue
        for name in short_windows(model, 2**30):
            setattr(model.config.get_text_config(), name, 4)
        if not obstacle_to_packing(model, 24, can_run=False):
            passes = obstacle_to_packing(model, 24, can_run=True) is None
            (exact if passes and error_when_packed(model) < 1e-5 else wrong).append(kind)
    assert wrong == []
    assert {*WINDOWED} - {"qwen2"} < {*exact}


def test_under_lora():
    trainer = make(build("llama"), lora_rank=2, per_device_eval_batch_size=32)
    expected = loss_of_each_alone(build("llama")).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_steps_read_nothing_and_soon_meet_no_new_graph(kind):
    counts = []

    class Watch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.append(read_counts())

    tiny.arguments(**LAZY)
    trainer = make(build(kind), max_steps=12, logging_steps=99, **LAZY)
    trainer.add_callback(Watch())
    trainer.train()
    assert len({count.host_reads for count in counts}) == 1
    assert (
        counts[-1].distinct_graphs
        == counts[len(trainer.get_train_dataloader()) + 1].distinct_graphs
    )
    assert counts[-1].distinct_graphs - counts[0].distinct_graphs <= 6  # After the kernels' check.


@pytest.mark.long(reason="compiles a mixture of experts")
@pytest.mark.simulated
def test_a_routers_mask_neither_breaks_the_graph_nor_compiles_it_again():
    from torch._dynamo.utils import counters

    from tests.support import oracle

    records = [{**one, "labels": one["input_ids"]} for one in oracle.records(1) * 8]
    options = {"train_dataset": records, "data_collator": DataCollatorWithFlattening()}
    tiny.arguments()
    trainer = tiny.trainer(oracle.build("experts"), options=options, torch_compile=True)
    before = read_counts().compiled_graphs
    trainer.train()
    assert (read_counts().compiled_graphs - before, dict(counters["graph_break"])) == (1, {})
