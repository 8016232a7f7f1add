"""The mode that `gaudi-ext train` chooses on a Gaudi, and what it then compiles."""

import contextlib
import io
import json
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from optimum_gaudi_ext import GaudiTrainer, GaudiWarning
from optimum_gaudi_ext.cli.flags import parse
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.arguments import requested
from optimum_gaudi_ext.finetune.mode import History, choose_mode, explained, mode_flags
from optimum_gaudi_ext.finetune.trainer import FullBatchTrainer
from optimum_gaudi_ext.modeling.introspection import is_recurrent
from optimum_gaudi_ext.planning.inputs import Host
from optimum_gaudi_ext.planning.plan import make_plan
from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.training.flags.options import read_options
from tests.cli.train_jobs import as_released, interrupt, small_job
from tests.finetune.test_packing import build, make
from tests.support import architectures, tiny

GAUDI = Host(sdk_installed=True, cards=8)
OLD_SDK = replace(GAUDI, sdk_version=(1, 19))
RELEASED, FELL_BACK = History(None, False), History("eager", True)


def zero(stage):
    return f"--deepspeed {json.dumps({'zero_optimization': {'stage': stage}}, separators=',:')}"


def exported(value, loaded=None):
    return replace(GAUDI, lazy_mode_variable=value, loaded_mode=loaded)


def test_the_mode_and_its_reason():
    Path("job.yaml").write_text("torch_compile: false")
    for words, host, history, mode, reason in [
        ("", GAUDI, None, "compile", "train's default"),
        ("", OLD_SDK, None, "compile", "train's default"),
        ("", exported("0", loaded="eager"), None, "compile", "train's default"),
        ("--use_regional_compilation", GAUDI, None, "compile", "train's default"),
        ("--fsdp full_shard", GAUDI, None, "compile", "train's default"),
        ("--lora_rank 2 --load_in_4bit", GAUDI, None, "compile", "train's default"),
        (zero(2), GAUDI, None, "compile", "train's default"),
        (zero(3), GAUDI, None, "eager", "ZeRO-3"),
        (f"{zero(3)} --torch_compile", GAUDI, None, "compile", "--torch_compile"),
        ("--fp8", GAUDI, None, "eager", "fp8"),
        ("--context_parallel_size 2", GAUDI, None, "eager", "context parallelism"),
        ("--torch_compile False", OLD_SDK, None, "eager", "--torch_compile False"),
        ("job.yaml", GAUDI, None, "eager", "--torch_compile False"),
        ("--use_lazy_mode False", GAUDI, None, "eager", "--use_lazy_mode False"),
        ("--use_lazy_mode", GAUDI, None, "lazy", "--use_lazy_mode"),
        ("--use_hpu_graphs", GAUDI, None, "eager", "--use_hpu_graphs"),
        ("--use_hpu_graphs", OLD_SDK, None, "lazy", "--use_hpu_graphs"),
        ("", exported("0"), None, "eager", "PT_HPU_LAZY_MODE=0"),
        ("", exported("1"), None, "lazy", "PT_HPU_LAZY_MODE=1"),
        ("", exported(None, loaded="lazy"), None, "lazy", "already loaded"),
        ("", GAUDI, RELEASED, "eager", "begun without compiling"),
        ("", OLD_SDK, RELEASED, "lazy", "begun without compiling"),
        ("", GAUDI, History("lazy", False), "lazy", "keeps its mode"),
        ("", exported("0"), History("compile", False), "compile", "keeps its mode"),
        ("--torch_compile False", GAUDI, History("compile", False), "eager", "False"),
        ("--torch_compile_backend hpu_backend", GAUDI, FELL_BACK, "eager", "failed to compile"),
    ]:
        job = parse(words.split()).job
        chosen = choose_mode(requested(job), job.training, host, history)
        flags = requested(job.with_training(**mode_flags(chosen)))
        plan = explained(make_plan(read_options(flags), None, host), chosen)
        assert (plan.mode, plan.notices) == (mode, ()), words
        assert reason in dict(plan.reasons)["mode"], words


def save_job(kind, start=""):
    """With records of many lengths, and short last batches in training and in evaluation."""
    records = (
        json.dumps({"text": f"{start}{n:02}" + "abcdefg"[: n % 7] * 2}) + "\n" for n in range(99)
    )
    Path("a.jsonl").write_text("".join(next(records) for _ in range(29)))
    Path("b.jsonl").write_text("".join(next(records) for _ in range(13)))
    tiny.arguments()  # Before the model's module loads the SDK.
    build(kind).save_pretrained("model")
    tiny.byte_tokenizer().save_pretrained("model")


def printed_by(job, run=main):
    with contextlib.redirect_stdout(printed := io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("error", GaudiWarning)
        run(job)
    return printed.getvalue()


def mode_in(printed):
    return re.search(r"\n  mode +(\w+)", printed)[1]


JOB = (
    "train --model model --data a.jsonl --eval_data b.jsonl --max_length 32 --num_train_epochs 2 "
    "--per_device_train_batch_size 4 --per_device_eval_batch_size 3 --report_to none "
    "--eval_strategy epoch --sample_length 3 --output_dir out"
)


def check_compiles_whole(kind, flags):
    from torch._dynamo.utils import counters

    graphs, sizes, usual = [], set(), GaudiTrainer.training_step

    def training_step(self, model, batch, *rest):
        if not graphs:
            sizes.update((len(self.train_dataset) % 4, len(self.eval_dataset) % 3))
        loss = usual(self, model, batch, *rest)
        graphs.append(read_counts().compiled_graphs)
        return loss

    def evaluate(self, *positional, own=GaudiTrainer.evaluate, **keywords):
        before.append(read_counts().compiled_graphs)
        return own(self, *positional, **keywords)

    before = []
    GaudiTrainer.training_step, GaudiTrainer.evaluate = training_step, evaluate
    printed = printed_by([*JOB.split(), *flags.split()])
    assert 0 not in sizes
    assert graphs[0] == read_counts().compiled_graphs
    if "RANK" not in os.environ:
        assert mode_in(printed) == "compile"
        assert ("not packed" in printed) == (kind == "bloom")
        assert not counters["graph_break"]
        assert graphs[0] - before[0] == 2


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long(reason="compiles a model twice"))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("mistral", ""),
        long("gemma3", "--lora_rank 2 --gradient_checkpointing"),
        long("llama", "--gradient_accumulation_steps 2"),
        long("gpt_oss", ""),
        long("bloom", ""),
    ],
)
def test_by_default_one_graph_trains_and_one_evaluates(kind, flags):
    save_job(kind)
    check_compiles_whole(kind, flags)


@pytest.mark.long(reason="compiles a model twice")
@pytest.mark.simulated
def test_so_it_is_where_no_two_records_share_a_row():
    save_job("llama", start=15 * "x")
    with mock.patch("optimum_gaudi_ext.training.metrics.shapes.logging") as log:
        check_compiles_whole("llama", "")
    assert not log.mock_calls, "a filled batch is no new shape"


@pytest.mark.simulated
def test_shapes_are_static_and_a_recurrent_model_compiles_by_blocks():
    flags = {"torch_compile": True, "skip_replacements": ["fused_rms_norm"]}
    tiny.arguments(**flags)
    plugin = make(build("mamba"), **flags).accelerator.state.dynamo_plugin
    assert (plugin.dynamic, plugin.use_regional_compilation) == (False, True)


@pytest.mark.parametrize("name", ["qwen3_5_text", "rwkv", "recurrent_gemma", "gemma3_text"])
def test_which_models_are_recurrent(name):
    assert is_recurrent(architectures.build(name)) == (name != "gemma3_text")


@pytest.fixture
def _saved():
    save_job("llama")


@pytest.mark.long(reason="each of two ranks compiles a model twice")
@pytest.mark.simulated(ranks=2)
@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("flags", ["", "--fsdp full_shard"])
def test_on_two_cards_no_graph_comes_late(flags):
    check_compiles_whole("llama", flags)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "size"), [("llama", 8), ("bloom", 16), ("trocr", 16), ("mamba", 16)]
)
def test_the_rows_that_fill_a_batch_change_nothing(kind, size):
    sizes = {f"per_device_{use}_batch_size": size for use in ("train", "eval")}
    flags = {**sizes, "max_steps": 2, "gradient_accumulation_steps": 2, "shape_buckets": 0}
    outcomes = []
    with torch.compiler.set_stance("force_eager"):
        for compiles in (True, False):
            trainer = make(build(kind), torch_compile=compiles, **flags)
            assert len(trainer.train_dataset) % size
            assert isinstance(trainer, FullBatchTrainer) == compiles
            outcomes.append({**tiny.outcome(trainer), "held": trainer.evaluate()["eval_loss"]})
    tiny.assert_same(*outcomes, tolerance=1e-5)


@pytest.mark.simulated
def test_a_resumed_run_keeps_its_mode():
    job = [*small_job(), "--save_steps", "2", "--max_steps", "6", "--output_dir", "out"]
    with torch.compiler.set_stance("force_eager"):  # Only the choice is tested.
        assert mode_in(printed_by(job, lambda job: interrupt(job, after_step=3))) == "compile"
        assert mode_in(printed_by(job, lambda job: interrupt(job, after_step=3))) == "compile"
        as_released("out/checkpoint-2")
        assert mode_in(printed_by(job, lambda job: interrupt(job, after_step=5))) == "eager"
        assert mode_in(printed := printed_by(job)) == "eager"
    assert "Resuming after step 4" in printed


@pytest.mark.long(reason="each of two ranks starts DeepSpeed and compiles a model")
@pytest.mark.without_sdk(ranks=2, env={"DS_ACCELERATOR": "cpu"})
@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_2_compiles_whole_and_zero_3_does_not(stage):
    """On the CPU, since DeepSpeed does not run on the simulator."""
    import deepspeed
    from torch._dynamo.utils import counters

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile C++.
    config = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": "auto"}
    flags = ["--deepspeed", json.dumps(config), "--torch_compile_backend", "eager", "--use_cpu"]
    flags += ["--optim", "adamw_torch", "--dataloader_drop_last", "--sample_length", "0"]
    assert main([*JOB.split(), *flags, "--save_strategy", "no"]) == 0
    assert counters["stats"]["unique_graphs"]
    assert bool(counters["graph_break"]) == (stage == 3)


@pytest.mark.simulated
def test_doctor_plans_as_train_does():
    from tests.cli.test_doctor import probed

    plan = probed(["train", "--lora_rank", "2"]).plan
    assert (plan["mode"], plan["mixed_precision"]) == ("compile", "bf16")
    assert probed(["--bf16"]).plan["mode"] == "eager"


@pytest.mark.simulated
def test_a_run_that_failed_to_compile_resumes_in_eager_mode():
    def fail(*_, **__):
        raise RuntimeError("no such kernel")

    job = [*small_job(), "--save_steps", "2", "--max_steps", "4", "--dtype", "fp32"]
    job += ["--attn_implementation", "sdpa", "--torch_compile"]  # With no kernels to check.
    tiny.arguments()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("habana_frameworks.torch._compiler.aot_autograd", fail)
        with pytest.warns(GaudiWarning, match="no such kernel"):
            interrupt(job, after_step=3)
    torch.compiler.set_stance("default")  # As in a new process.
    printed = printed_by(job)
    assert re.search(
        "mode +eager +the model failed to compile.*Resuming after step 2", printed, re.S
    )
    assert read_counts().compiled_graphs == 0
