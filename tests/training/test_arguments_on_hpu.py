"""Each device branch of the arguments, end to end. These run on Transformers 4.55 too."""

import dataclasses
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from transformers import HfArgumentParser, TrainingArguments, set_seed

from optimum_gaudi_ext import (
    GaudiError,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
    GaudiWarning,
)
from tests.support.cases import CASES, command_lines, config_file, fill_hub_cache, go_offline


def sdk_is_lazy():
    return sys.modules["habana_frameworks.torch.utils.internal"].is_lazy()


def autocast_dtypes():
    x = torch.ones(2, 2, device="hpu")
    with torch.autocast("hpu", dtype=torch.bfloat16):
        results = {"mm": x.mm(x), "softmax": x.softmax(-1), "sin": x.sin()}
    return {name for name, result in results.items() if result.dtype == torch.bfloat16}


def assert_backward_works(args):
    weight = torch.ones(1, device=args.device, requires_grad=True)
    (weight * 2).sum().backward()
    assert (weight.grad.device.type, weight.grad.item()) == ("hpu", 2)


def as_test_case(line):
    # Only this flag is wrong for one process, so only it needs the line's own number of ranks.
    ranks = line["world_size"] if "--context_parallel_size" in line["argv"] else 1
    host = pytest.mark.simulated(env=line["env"], ranks=ranks)
    return pytest.param(line, marks=host, id=line["source"])


@pytest.mark.parametrize("line", [as_test_case(line) for line in command_lines()])
def test_a_real_command_line_parses_and_gives_its_mode(line, tmp_path):
    os.chdir(tempfile.mkdtemp(dir=tmp_path))  # One folder per rank.
    go_offline("cache")
    for name in {word.split("=")[-1] for word in line["argv"] if "Habana/" in word}:
        fill_hub_cache("cache", name, {"use_fused_adam": True, "use_torch_autocast": True})
    Path("configs").symlink_to(CASES / "configs")
    kind = GaudiSeq2SeqTrainingArguments if line["seq2seq"] else GaudiTrainingArguments
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        (args,) = HfArgumentParser(kind).parse_args_into_dataclasses(line["argv"])

    assert (args.device.type, args.gaudi_plan.mode) == ("hpu", line["mode"])
    assert sdk_is_lazy() == (line["mode"] == "lazy")
    ours = [str(warning.message) for warning in heard if warning.category is GaudiWarning]
    assert all(message.startswith("Set aside") for message in ours)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ({"use_habana": True, "use_lazy_mode": True}, "lazy"),
        ({"use_habana": True, "use_lazy_mode": False}, "eager"),
        ({"torch_compile": True}, "compile"),
        ({"ddp_backend": "hccl"}, "eager"),
    ],
)
def test_the_flags_alone_pick_the_mode(flags, mode):
    args = GaudiTrainingArguments("out", bf16=True, **flags)
    assert (args.gaudi_plan.mode, sdk_is_lazy()) == (mode, mode == "lazy")
    assert os.environ["PT_HPU_LAZY_MODE"] == str(int(mode == "lazy"))
    assert args.torch_compile_backend == ("hpu_backend" if mode == "compile" else None)
    assert args.adam_epsilon == 1e-6
    assert_backward_works(args)
    stock = TrainingArguments("out")
    assert (args.device, args.n_gpu, args.local_rank) == (
        stock.device,
        stock.n_gpu,
        stock.local_rank,
    )


@pytest.mark.hpu(env={"PT_HPU_LAZY_MODE": "0"})
def test_the_variable_beats_the_flag_and_an_early_probe_does_no_harm():
    set_seed(0)  # Transformers looks for the HPU here, and remembers that it found none.
    with pytest.warns(GaudiWarning, match="PT_HPU_LAZY_MODE=0"):
        args = GaudiTrainingArguments("out", use_lazy_mode=True, bf16=True)
    assert not sdk_is_lazy()
    assert_backward_works(args)


@pytest.mark.hpu(env={"PT_HPU_LAZY_MODE": "1"})
def test_compile_refuses_lazy_mode_before_and_after_the_load():
    with pytest.raises(GaudiError, match="PT_HPU_LAZY_MODE=1 is set"):
        GaudiTrainingArguments("out", torch_compile_backend="hpu_backend")
    assert "habana_frameworks.torch" not in sys.modules
    args = GaudiTrainingArguments("out")
    with pytest.raises(GaudiError, match="already loaded in lazy mode"):
        dataclasses.replace(args, torch_compile=True)


@pytest.mark.hpu
@pytest.mark.parametrize("by_variable", [False, True])
def test_the_cpu_leaves_the_sdk_unloaded_for_later_arguments(by_variable):
    os.environ["ACCELERATE_USE_CPU"] = str(by_variable)
    assert GaudiTrainingArguments("out", use_cpu=not by_variable).device.type == "cpu"
    assert "habana_frameworks.torch" not in sys.modules
    del os.environ["ACCELERATE_USE_CPU"]
    assert_backward_works(GaudiTrainingArguments("out", use_lazy_mode=True))
    assert sdk_is_lazy()


@pytest.mark.hpu
def test_use_habana_false_keeps_off_the_card():
    args = GaudiTrainingArguments("out", use_habana=False)
    assert args.device.type == args.distributed_state.device.type == "cpu"
    assert args.adam_epsilon == 1e-8
    assert dataclasses.replace(args, use_habana=True).device.type == "hpu"


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_CARDS": "0"})
def test_an_sdk_with_no_card():
    with pytest.raises(GaudiError, match=r"no card.*--use_cpu"):
        GaudiTrainingArguments("out", use_habana=True)
    assert GaudiTrainingArguments("out").device.type == "cpu"


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_STOCK_TORCH": "1"})
def test_an_sdk_that_refuses_lazy_mode():
    with pytest.raises(GaudiError, match=r"(?s)stock torch.*Intel's own build"):
        GaudiTrainingArguments("out", use_lazy_mode=True)
    assert "PT_HPU_LAZY_MODE" not in os.environ


@pytest.mark.hpu
def test_a_backward_pass_before_the_load_is_caught_every_time():
    torch.ones(1, requires_grad=True).sum().backward()
    for _ in range(2):
        with pytest.raises(GaudiError, match="backward pass on the HPU fails"):
            GaudiTrainingArguments("out")


@pytest.mark.hpu
def test_a_configured_state_on_another_device_is_an_error():
    PartialState(cpu=True)
    with pytest.raises(GaudiError, match="Accelerate's state is on cpu"):
        GaudiTrainingArguments("out", accelerator_config={"use_configured_state": True})


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("settings", "in_bf16"),
    [
        ({}, {"mm"}),
        ({"autocast_fp32_ops": ["softmax"]}, {"mm"}),
        ({"autocast_bf16_ops": ["sin "]}, {"sin"}),
        ({"autocast_bf16_ops": ["sin", "mm"], "autocast_fp32_ops": ["softmax"]}, {"sin", "mm"}),
    ],
)
def test_the_configs_lists_take_effect(settings, in_bf16):
    name = config_file(use_torch_autocast=True, **settings)
    args = GaudiTrainingArguments("out", gaudi_config_name=name)
    assert autocast_dtypes() == in_bf16
    assert dataclasses.replace(args).gaudi_plan.autocast_ops == args.gaudi_plan.autocast_ops
    with pytest.raises(GaudiError, match="too late"):
        GaudiTrainingArguments(
            "out", bf16=True, gaudi_config_name=config_file(autocast_bf16_ops=["cos"])
        )


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ({"half_precision_backend": "cpu_amp"}, "cpu_amp"),
        ({"deepspeed": {"zero_optimization": {"stage": 1}}}, "DeepSpeed"),
    ],
)
def test_no_lists_are_declared_under(flags, notice):
    name = config_file(autocast_bf16_ops=["sin"])
    with pytest.warns(GaudiWarning, match=notice):
        GaudiTrainingArguments("out", bf16=True, gaudi_config_name=name, **flags)
    assert autocast_dtypes() == {"mm"}


@pytest.mark.hpu
def test_copies_keep_the_fused_optimizer_until_another_is_chosen():
    args = GaudiTrainingArguments("out", use_lazy_mode=True)
    rebuilt = GaudiTrainingArguments(**json.loads(args.to_json_string()))
    assert dataclasses.replace(args, seed=1).gaudi_plan.fused_adam
    assert rebuilt.gaudi_plan.fused_adam
    assert not dataclasses.replace(args, optim="adamw_torch").gaudi_plan.fused_adam


@pytest.mark.hpu(ranks=2)
def test_deepspeed_gets_its_state_on_hccl_and_leaves_no_variable():
    args = GaudiTrainingArguments("out", deepspeed={"zero_optimization": {"stage": 1}})
    assert (args.distributed_state.distributed_type, dist.get_backend()) == ("DEEPSPEED", "hccl")
    assert (str(args.device), args.world_size) == ("hpu:0", 2)
    if transformers.__version__.startswith("5."):
        assert "ACCELERATE_USE_DEEPSPEED" not in os.environ
    dist.barrier()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("stage", "lazy", "exported", "expected"),
    [(3, True, None, "10"), (3, True, "500", "500"), (2, True, None, None), (3, False, None, None)],
)
def test_zero3_in_lazy_mode_gets_short_graphs(stage, lazy, exported, expected):
    if exported:
        os.environ["PT_HPU_MAX_COMPOUND_OP_SIZE"] = exported
    with open("zero.json", "w") as file:
        json.dump({"zero_optimization": {"stage": stage}}, file)
    GaudiTrainingArguments("out", use_lazy_mode=lazy, deepspeed="zero.json")
    assert os.environ.get("PT_HPU_MAX_COMPOUND_OP_SIZE") == expected
