"""The arguments on a host with no SDK. These run on Transformers 4.55 too."""

import copy
import dataclasses
import json
import os
import pickle
from datetime import timedelta
from unittest import mock

import pytest
import torch
import transformers
from accelerate import PartialState
from accelerate.state import AcceleratorState
from transformers import HfArgumentParser, Seq2SeqTrainingArguments, TrainingArguments
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.trainer_pt_utils import AcceleratorConfig

from optimum_gaudi_ext import (
    GaudiError,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainer,
    GaudiTrainingArguments,
    GaudiWarning,
)
from tests.support.cases import config_file

ON_4 = transformers.__version__.startswith("4.")
only_on_5 = pytest.mark.skipif(ON_4, reason="Transformers 4 talks to Accelerate through variables")
PAIRS = [
    (GaudiTrainingArguments, TrainingArguments),
    (GaudiSeq2SeqTrainingArguments, Seq2SeqTrainingArguments),
]
ZERO_3 = {"zero_optimization": {"stage": 3}}


def parse(*argv):
    return HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses(list(argv))[0]


def fallback(**flags):
    with pytest.warns(GaudiWarning, match="not installed") as heard:
        args = GaudiTrainingArguments("out", use_habana=True, **flags)
    assert [warning.category for warning in heard].count(GaudiWarning) == 1
    return args


@pytest.mark.parametrize(("ours", "stock"), PAIRS)
@pytest.mark.parametrize("flags", [{}, {"use_cpu": True, "bf16": True}, {"torch_compile": True}])
def test_without_gaudi_flags_they_equal_stock_with_no_nan_filter(ours, stock, flags):
    flags = {**flags, "logging_dir": "logs"} if ON_4 else flags  # Its default holds the time.
    expected, found = stock("out", **flags, logging_nan_inf_filter=False), ours("out", **flags)
    assert isinstance(found, stock)
    assert {name: found.to_dict()[name] for name in expected.to_dict()} == expected.to_dict()
    for name in ("device", "n_gpu", "local_rank", "parallel_mode", "world_size"):
        assert getattr(found, name) == getattr(expected, name)


def test_stock_fields_keep_their_positions():
    stock = [field.name for field in dataclasses.fields(TrainingArguments)]
    assert [f.name for f in dataclasses.fields(GaudiTrainingArguments)][: len(stock)] == stock


def test_an_old_command_falls_back_to_the_cpu_with_one_warning_and_the_old_defaults():
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=AssertionError):
        args = fallback(
            use_lazy_mode=True,
            bf16=True,
            gaudi_config_name="Habana/gpt2",
            ddp_backend="hccl",
            torch_compile_backend="hpu_backend",
        )
    assert (args.device.type, args.torch_compile_backend) == ("cpu", "inductor")
    assert (args.optim, args.adam_epsilon, args.ddp_bucket_cap_mb) == ("adamw_torch", 1e-6, 230)
    assert args.logging_nan_inf_filter is args.ddp_find_unused_parameters is False


def test_the_users_values_beat_the_old_defaults_even_where_they_are_the_stock_ones():
    args = fallback(adam_epsilon=1e-8, logging_nan_inf_filter=True, optim="adamw_torch_fused")
    assert (args.adam_epsilon, args.logging_nan_inf_filter) == (1e-8, True)
    assert args.optim == "adamw_torch_fused"


def test_strict_makes_the_fallback_and_a_misspelt_key_errors():
    with pytest.raises(GaudiError, match="not installed"):
        GaudiTrainingArguments("out", use_habana=True, gaudi_strict=True)
    with pytest.raises(GaudiError, match="Did you mean"):
        GaudiTrainingArguments(
            "out", gaudi_config_name=config_file(fused_adam=1), gaudi_strict=True
        )


def test_a_local_config_is_checked_off_the_hpu():
    with pytest.raises(GaudiError, match="use_fused_adam must be"):
        GaudiTrainingArguments("out", gaudi_config_name=config_file(use_fused_adam="yes"))


@pytest.mark.filterwarnings("ignore::optimum_gaudi_ext.GaudiWarning")
@pytest.mark.parametrize("name", ["use_habana", "use_lazy_mode", "logging_nan_inf_filter"])
@pytest.mark.parametrize(
    ("form", "value"),
    [("--{}", True), ("--{} False", False), ("--{}=true", True), ("--no_{}", False)],
)
def test_switches_parse_in_every_form(name, form, value):
    assert getattr(parse(*form.format(name).split()), name) is value


def test_unset_switches_stay_unset_and_help_renders():
    assert parse().use_habana is parse().use_lazy_mode is None
    text = HfArgumentParser(GaudiSeq2SeqTrainingArguments).format_help()
    assert "--use_lazy_mode" in text
    assert "gaudi_filled_fields" not in text


@pytest.mark.parametrize(
    "flags",
    [
        {"throughput_warmup_steps": -1},
        {"context_parallel_size": 0},
        {"context_parallel_size": 2},
        {"shape_buckets": 2.5},
        {"use_lazy_mode": "False"},
        {"distribution_strategy": "fast"},
        {"fp8": True},
    ],
)
def test_a_bad_value_is_an_error_that_names_the_flag(flags):
    with pytest.raises(GaudiError, match=f"--{next(iter(flags))}"):
        GaudiTrainingArguments("out", **flags)


@pytest.mark.without_sdk
def test_torchs_switches_are_set():
    from torch._dynamo import config

    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    flags = {"cache_size_limit": 77, "allow_unspec_int_on_nn_module": True}
    GaudiTrainingArguments("out", sdp_on_bf16=True, inline_inbuilt_nn_modules=False, **flags)
    assert torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    assert (config.recompile_limit, config.allow_unspec_int_on_nn_module) == (77, True)
    assert config.inline_inbuilt_nn_modules is False


def test_a_dynamo_flag_that_torch_lacks_is_named(monkeypatch):
    monkeypatch.setattr("torch._dynamo.config", object())
    with pytest.warns(GaudiWarning, match="--cache_size_limit has no effect"):
        GaudiTrainingArguments("out", cache_size_limit=3)


@pytest.mark.filterwarnings("ignore::optimum_gaudi_ext.GaudiWarning")
@pytest.mark.parametrize("ours", [GaudiTrainingArguments, GaudiSeq2SeqTrainingArguments])
def test_it_pickles_copies_and_serialises(ours):
    args = ours("out", use_habana=True, warmup_ratio=0.1, report_to="none")
    rebuilt = ours(**json.loads(args.to_json_string()))
    for other in (pickle.loads(pickle.dumps(args)), copy.deepcopy(args), dataclasses.replace(args)):
        assert other.to_dict() == args.to_dict()
        assert other.gaudi_plan == args.gaudi_plan == rebuilt.gaudi_plan
    assert rebuilt.gaudi_filled_fields == args.gaudi_filled_fields


def test_a_copy_decides_anew_what_the_user_left_open():
    args = dataclasses.replace(fallback(ddp_bucket_cap_mb=5), use_habana=None)
    assert (args.adam_epsilon, args.use_cpu, args.ddp_bucket_cap_mb) == (1e-8, False, 5)
    assert args.optim == TrainingArguments("out").optim


@pytest.mark.parametrize("name", ["hub_token", "push_to_hub_token"])
def test_no_token_is_printed(name):
    args = GaudiTrainingArguments("out", **{name: "hf_secret"})
    assert args.hub_token == "hf_secret"
    assert "hf_secret" not in repr(args) + str(args) + args.to_json_string()


def test_timeout_backend_and_the_deepspeed_variable_reach_the_state_and_only_it():
    seen = []

    def failing_state(**keywords):
        seen.append((keywords, os.environ.get("ACCELERATE_USE_DEEPSPEED")))
        raise ConnectionError

    with mock.patch("transformers.training_args.PartialState", failing_state):
        for flags in ({"ddp_backend": "gloo"}, {"deepspeed": ZERO_3}):
            with pytest.raises(ConnectionError):
                GaudiTrainingArguments("out", ddp_timeout=7, **flags)
            assert "ACCELERATE_USE_DEEPSPEED" not in os.environ
    timeout = {"timeout": timedelta(seconds=7)}
    assert seen == [({"backend": "gloo", **timeout}, None), (timeout, "true")]


@only_on_5
def test_the_users_own_deepspeed_variable_survives():
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "false"
    GaudiTrainingArguments("out", deepspeed=ZERO_3)
    assert os.environ["ACCELERATE_USE_DEEPSPEED"] == "false"


def test_a_configured_state_is_reused_by_copies_too_and_has_its_two_errors():
    config = AcceleratorConfig(use_configured_state=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(ValueError, match="requires a pre-configured"):
        GaudiTrainingArguments("out", accelerator_config=config)
    PartialState().mine = True
    with pytest.raises(RuntimeError, match="not initialized for DeepSpeed"):
        GaudiTrainingArguments("out", accelerator_config=config, deepspeed=ZERO_3)
    args = dataclasses.replace(GaudiTrainingArguments("out", accelerator_config=config))
    assert args.distributed_state.mine


@only_on_5
@pytest.mark.parametrize("failure", [{}, {"tf32": True}, {"context_parallel_size": 3}])
@pytest.mark.parametrize(
    "flags",
    [
        {"use_cpu": True, "bf16": True, "torch_compile": True},
        {"deepspeed": ZERO_3},
        {"fsdp": True, "fsdp_config": {"cpu_ram_efficient_loading": True}},
        {"minimize_memory": True, "logging_dir": "logs", "ray_scope": "all"},
    ],
)
def test_one_object_changes_nothing_for_the_next(flags, failure):
    expected, before = GaudiTrainingArguments("out").to_dict(), dict(os.environ)
    given = copy.deepcopy(flags)
    if failure:
        with pytest.raises(ValueError, match=next(iter(failure))):
            GaudiTrainingArguments("out", **given, **failure)
        assert os.environ == before
    else:
        alive = GaudiTrainingArguments("out", **given)
        assert is_deepspeed_zero3_enabled() == bool(alive.deepspeed)
    following = GaudiTrainingArguments("out")
    assert (following.to_dict(), dict(os.environ), given) == (expected, before, flags)
    assert following.deepspeed_plugin is None
    assert not is_deepspeed_zero3_enabled()


def test_a_failure_leaves_accelerates_state_as_it_was():
    GaudiTrainingArguments("out").distributed_state.mine = True
    with pytest.raises(GaudiError):
        GaudiTrainingArguments("out", context_parallel_size=3)
    assert PartialState().mine


def test_flags_that_travel_by_variable_set_it():
    GaudiTrainingArguments(
        "out",
        minimize_memory=True,
        fsdp="full_shard",
        fsdp_config={"cpu_ram_efficient_loading": True},
    )
    assert os.environ["PT_HPU_FP8_MINIMIZE_MEMORY"] == "true"
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "true"


@pytest.mark.skipif(not ON_4, reason="runs in the Transformers 4.55 environment")
def test_the_trainer_names_the_transformers_that_it_needs():
    with pytest.raises(GaudiError, match=r"5\.3 or later"):
        GaudiTrainer(model=torch.nn.Linear(1, 1))
