"""`gaudi-ext estimate`, against the simulator's allocator and the real engines."""

import json
import os
import shlex
import threading
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from optimum_gaudi_ext import GaudiError
from tests.cli.train_jobs import EAGER, estimate_here, measured_peak, save_for_estimates
from tests.support import architectures, tiny
from tests.support.cpu_memory import peak_bytes
from tests.support.processes import gaudi_ext

JOB = ["--model", "model", "--max_length", 128]
ONE_ROW = "--per_device_train_batch_size 1 --per_device_eval_batch_size 1"
LINEAR_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
PARTS = ("weights", "gradients", "optimizer", "activations")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
LLAMA_8B |= {"vocab_size": 128256, "max_position_embeddings": 8192}


def check(flags, mode=EAGER):
    words = [*JOB, *shlex.split(flags), *mode]
    measured = measured_peak(*words)
    found = estimate_here(*words, "--card", "gaudi2")
    assert found["peak_gib"] == pytest.approx(measured, rel=0.1)
    assert sum(found[f"{part}_gib"] for part in PARTS) == pytest.approx(found["peak_gib"])
    return found


@pytest.fixture
def _saved():
    save_for_estimates()  # Not in the test's process, where it would load the SDK in eager mode.


@pytest.mark.simulated
@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--lora_rank 8 --lora_targets q_proj v_proj",
        "--dtype fp32",
        "--pure_bf16",
        "--use_lazy_mode",
        f"{ONE_ROW} --optim adamw_torch",
        "--lora_rank 8 --gradient_checkpointing",
        "--gradient_checkpointing",
        f"{ONE_ROW} --gradient_accumulation_steps 2",
        f"{ONE_ROW} --optim adafactor",
        "--attn_implementation eager",
        "--flash_attention_recompute False",
        "--lora_rank 8 --gradient_checkpointing --per_device_eval_batch_size 16",
    ],
)
def test_the_peak_is_within_a_tenth_of_the_allocators(flags):
    check(flags)


def save_full_rows():
    """An estimate is of full rows and batches."""
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).write_text((json.dumps({"text": "a" * 127}) + "\n") * 8)


MODELS = {
    "llama": {"num_hidden_layers": 4},
    "chunked": {"num_hidden_layers": 2, "vocab_size": 2**17, "tie_word_embeddings": True},
    "experts": {"kind": "mixtral", "num_hidden_layers": 2, "num_local_experts": 8},
    "window": {"kind": "mistral", "num_hidden_layers": 2, "sliding_window": 16},
}


@pytest.fixture
def saved_kind(request):
    save_for_estimates(**MODELS[request.param])
    save_full_rows()


@pytest.mark.long(reason="compiles, or trains a vocabulary of 131,072 tokens or 8 experts")
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("saved_kind", "mode", "flags"),
    [
        ("llama", "compile", "--gradient_checkpointing"),
        ("window", "compile", "--lora_rank 8"),
        ("chunked", "compile", ""),
        ("chunked", "lazy", "--use_lazy_mode"),
        ("experts", "compile", ""),
        ("experts", "lazy", "--use_lazy_mode"),
        ("experts", "eager", "--torch_compile False"),
    ],
    indirect=["saved_kind"],
)
def test_so_it_is_in_each_mode(saved_kind, mode, flags):
    assert check(flags, mode=[])["mode"] == mode


@pytest.mark.simulated
def test_it_counts_the_chunked_loss_only_where_that_runs():
    LlamaConfig(**MODELS["chunked"], hidden_size=64, intermediate_size=64).save_pretrained("model")
    words, logits = [*JOB, "--card", "gaudi2", "--per_device_eval_batch_size", 4], 0.25
    for flags, mode, is_chunked in [
        ("", "compile", True),
        ("--use_hpu_graphs_for_training", "eager", True),  # They need lazy mode.
        ("--use_hpu_graphs_for_training --use_lazy_mode", "lazy", False),
        ("--use_hpu_graphs_for_inference --use_lazy_mode", "lazy", False),
    ]:
        found = estimate_here(*words, *flags.split())
        assert (found["mode"], found["largest_activations_gib"] < logits) == (mode, is_chunked)


@pytest.mark.simulated
def test_it_counts_the_experts_kernel_only_where_that_runs():
    save_for_estimates(**MODELS["experts"])
    modes = ([], ["--use_lazy_mode"], EAGER)
    peaks = [estimate_here(*JOB, "--card", "gaudi2", *mode)["peak_gib"] for mode in modes]
    assert peaks[0] == peaks[1] < 0.95 * peaks[2]


@pytest.mark.long(reason="traces and trains models with up to 12 layers or a large vocabulary")
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"vocab_size": 2**17, "tie_word_embeddings": True}),  # Its loss is chunked.
        ("gpt2", {}),
        ("opt", {"ffn_dim": 384, "word_embed_proj_dim": 128}),
        ("gemma3_text", {"head_dim": 32, "num_hidden_layers": 12}),
        ("qwen3_5_text", {"head_dim": 32, "num_hidden_layers": 8, **LINEAR_HEADS}),
        ("mamba", {"num_hidden_layers": 2}),  # Its rows are folded.
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    ],
    ids=str,
)
def test_so_it_is_for_other_architectures(kind, settings):
    save_for_estimates(kind=kind, **settings)
    save_full_rows()
    check("")


@pytest.fixture
def on_two_cards(request):
    """The flags, and their estimate."""
    save_for_estimates(num_hidden_layers=8)
    words = [*JOB, *request.param.split(), *EAGER]
    for stage in (1, 2, 3):
        sizes = {"reduce_bucket_size": 200_000, "stage3_max_live_parameters": 200_000}
        sizes |= {"stage3_prefetch_bucket_size": 50_000, "stage3_param_persistence_threshold": 0}
        config = {"zero_optimization": {"stage": stage, **sizes}, "bf16": {"enabled": "auto"}}
        config["train_micro_batch_size_per_gpu"] = "auto"
        Path(f"zero{stage}.json").write_text(json.dumps(config))
    printed = gaudi_ext("estimate", *words, "--card", "gaudi2", "--cards", 2, "--json").stdout
    return words, json.loads(printed)["peak_gib"]


@pytest.mark.long(reason="a fresh interpreter estimates, and then two ranks train")
@pytest.mark.simulated(ranks=2)
@pytest.mark.parametrize(
    "on_two_cards",
    [
        ONE_ROW,
        "--fsdp full_shard",
        f"--fsdp full_shard {ONE_ROW} --gradient_checkpointing",
        f"--fsdp full_shard {ONE_ROW} --gradient_accumulation_steps 2",
        f"--fsdp full_shard {ONE_ROW} --lora_rank 8",
        "--context_parallel_size 2",
    ],
    indirect=True,
)
def test_so_it_is_on_two_cards(on_two_cards):
    words, found = on_two_cards
    measured = measured_peak(*words)
    # FSDP's rule errs on the safe side, which shows where as little else is held as under LoRA.
    assert 0.9 * measured < found < (1.15 if "--lora_rank" in words else 1.1) * measured


@pytest.mark.long(reason="two ranks train under DeepSpeed, with the profiler on")
@pytest.mark.without_sdk(ranks=2, env={"DS_ACCELERATOR": "cpu"})
@pytest.mark.parametrize(
    "on_two_cards",
    [f"--deepspeed zero{n}.json {ONE_ROW} --max_length 32 --dtype bf16" for n in (1, 2, 3)],
    indirect=True,
)
def test_zeros_rules_against_deepspeed_on_the_cpu(on_two_cards):
    """DeepSpeed does not run on the simulator. With short rows, the kernels hardly matter."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile C++.
    words, found = on_two_cards
    with torch.profiler.profile(profile_memory=True) as profile:
        measured_peak(*words, "--optim", "adamw_torch_fused", read=lambda: torch.eye(1).item())
    measured = peak_bytes(profile, f"trace{os.environ['RANK']}.json", until="aten::eye") / 2**30
    assert found == pytest.approx(measured, rel=0.1)


def test_the_cpus_peak_leaves_out_only_what_was_freed(tmp_path):
    size = 2**26  # So large that each block is mapped on its own, and its place is used again.
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = torch.empty(size, dtype=torch.uint8)
        for _ in range(20):
            thread = threading.Thread(target=[torch.empty_like(kept)].clear)
            thread.start()
            thread.join()
        torch.eye(1)
    assert 2 * size <= peak_bytes(profile, str(tmp_path / "trace.json"), "aten::eye") < 6 * size


@pytest.mark.long(reason="traces a model of 8 billion weights several times")
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["--lora_rank", "--fsdp"]),
        ("--cards 8 --max_length 8192", ["--fsdp"]),
        ("--lora_rank 8 --max_length 8192 --per_device_train_batch_size 32", ["_checkpointing"]),
    ],
)
def test_each_change_that_it_offers_does_fit(flags, expected):
    LlamaConfig(**LLAMA_8B).save_pretrained("model")
    words = ["--model", "model", "--card", "gaudi2", *flags.split()]
    found = estimate_here(*words)
    assert not found["fits"]
    for change, flag in zip(found["changes"], expected, strict=True):
        assert flag in " ".join(change["flags"])
        again = estimate_here(*words, *change["flags"])
        assert again["fits"]
        assert again["peak_gib"] == pytest.approx(change["peak_gib"], abs=1e-4)  # It prints 0.01.


@pytest.mark.compat
def test_the_command_needs_a_config_alone_and_ends_well_if_the_job_is_too_large():
    LlamaConfig(**LLAMA_8B | {"hidden_size": 16384, "num_hidden_layers": 2}).save_pretrained("big")
    printed = gaudi_ext("estimate", "--model", "big", "--card", "gaudi2").stdout
    weights = 2 * 128256 * 16384 + 2 * 16384 * (16384 * 2.5 + 3 * 14336)
    assert f"optimizer    {8 * weights / 2**30:8.2f} GiB" in printed
    assert "It does not fit.\nIt fits, at a peak of " in printed
    assert os.listdir() == ["big"]


@pytest.mark.simulated
def test_it_takes_the_length_from_the_data_and_bounds_a_steps_time():
    save_for_estimates()
    found = estimate_here("--model", "model", "--data", "a.jsonl", "--card", "Gaudi3")
    assert (found["max_length"], found["fits"], found["changes"]) == (128, True, [])
    in_products = found["parameters"] - 1024 * 128  # All but the embedding.
    assert found["least_step_seconds"] == pytest.approx(6 * in_products * 512 / 1835e12, rel=0.01)


@pytest.mark.simulated
def test_what_the_meter_needs_of_torchs_fake_tensors():
    tiny.arguments()
    from optimum_gaudi_ext.cli.estimate.meter import Meter

    (meter := Meter()).place(layer := torch.nn.Linear(2**20, 2**10, bias=False, device="meta"))
    with meter:
        x = torch.empty(2**10, 2**20, device="hpu")
        view = x[1:]
        assert not torch.rand([]) < 0.5  # As LayerDrop asks.
        layer(x).sum().backward()
    assert (meter.others, meter.gradients, meter.flops) == (2**32, 2**32, 2 * 2 * 2**40)
    del x, view
    assert meter.others == 0


@pytest.mark.simulated
def test_attention_that_is_not_recomputed_keeps_its_scores():
    save_for_estimates()
    words = [*JOB, "--card", "gaudi2", "--lora_rank", 2, "--flash_attention_recompute"]
    kept, recomputed = (estimate_here(*words, flag)["peak_gib"] for flag in (False, True))
    assert (kept - recomputed) * 2**30 == 4 * 4 * 4 * 128**2 * 2  # Layers, rows, heads, scores.


@pytest.mark.simulated
def test_a_mistake_gets_one_message():
    from optimum_gaudi_ext import simulator
    from optimum_gaudi_ext.cli import estimate

    simulator.activate = lambda: None
    tiny.model("llama").config.save_pretrained("model")
    architectures.build("jetmoe").config.save_pretrained("reads")
    for flags, message in [
        ("--card h100", "invalid choice"),
        ("--cards 0", "1 or more"),
        ("--lora_rank 4 --load_in_4bit --use_lazy_mode", "not in lazy mode"),
        ("--lora_rank 4 --lora_targets query", "no layer 'query'"),
        ("--cards 2 --fsdp full_shard --use_lazy_mode", "FSDP does not work in lazy mode"),
        ("--deepspeed missing.json", "missing.json"),
        ("--per_device_train_batch_size 0", "1 or more"),
        ("--lr_scheduler_type cosine_with_min_lr", "--lr_scheduler_kwargs"),
        ("--use_cpu", "on a card"),
        ("--lora_rnak 4", "unrecognized arguments: --lora_rnak"),
        ("--model reads --max_length 16", "can't be traced"),
    ]:
        with pytest.raises(GaudiError, match=message):
            estimate.main(["--model", "model", "--card", "gaudi2", *flags.split()])
