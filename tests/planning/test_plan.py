"""Each rule of docs/devices.md, with plain fakes."""

import dataclasses
from dataclasses import replace

import pytest

from optimum_gaudi_ext import GaudiConfig, GaudiError
from optimum_gaudi_ext.planning.inputs import Host, OpLists, Options
from optimum_gaudi_ext.planning.plan import make_plan, plan_from_data, plan_to_data, revise_plan

LAPTOP = Host(cards=0)
GPU = Host(cards=0, other_accelerator="cuda")
GAUDI = Host(sdk_installed=True, sdk_version=(1, 24), cards=8)
NO_CARD = replace(GAUDI, cards=0)
LOADED_EAGER = replace(GAUDI, loaded_mode="eager")
LOADED_LAZY = replace(GAUDI, loaded_mode="lazy", lazy_mode_variable="1")
FUSED = {"use_fused_adam": True, "use_fused_clip_norm": True}


def plan(host=GAUDI, config=None, **options):
    return make_plan(Options(**options), None if config is None else GaudiConfig(**config), host)


def variable(value):
    return replace(GAUDI, lazy_mode_variable=value)


def assert_notice(made, text):
    assert len(made.notices) == (text is not None)
    assert text is None or text in made.notices[0]


@pytest.mark.parametrize(
    ("options", "host", "device", "force_cpu", "loads_sdk", "notice"),
    [
        ({"use_cpu": True}, GAUDI, "cpu", True, False, None),
        ({"use_cpu": True, "use_habana": True}, NO_CARD, "cpu", True, False, "--use_habana"),
        ({}, replace(GAUDI, accelerate_use_cpu=True), "cpu", True, False, None),
        ({}, GAUDI, "hpu", False, True, None),
        ({"use_habana": True}, GAUDI, "hpu", False, True, None),
        ({"use_habana": True}, replace(GAUDI, cards=None), "hpu", False, True, None),
        ({"use_habana": True}, LAPTOP, "cpu", True, False, "is not installed"),
        ({"use_habana": True}, GPU, "cuda", False, False, "runs on cuda"),
        ({"use_habana": False}, GAUDI, "cpu", True, True, None),
        ({"use_habana": False}, GPU, "cuda", False, False, None),
        ({}, NO_CARD, "cpu", False, True, None),
        ({}, LAPTOP, "cpu", False, False, None),
        ({}, GPU, "cuda", False, False, None),
    ],
)
def test_device(options, host, device, force_cpu, loads_sdk, notice):
    made = plan(host, **options)
    assert (made.device, made.force_cpu, bool(made.sdk_mode)) == (device, force_cpu, loads_sdk)
    assert made.gaudi_defaults == (device == "hpu" or options.get("use_habana", False))
    assert_notice(made, notice)


@pytest.mark.parametrize(
    ("options", "host", "mode", "backend", "notice"),
    [
        ({"torch_compile": True}, GAUDI, "compile", "hpu_backend", None),
        ({"torch_compile": True}, LOADED_EAGER, "compile", "hpu_backend", None),
        ({"torch_compile": True, "compile_backend": "eager"}, GAUDI, "compile", "eager", None),
        (
            {"torch_compile": True, "compile_backend": "inductor"},
            GAUDI,
            "compile",
            "hpu_backend",
            "no backend inductor",
        ),
        ({"torch_compile": True, "use_lazy_mode": True}, GAUDI, "compile", "hpu_backend", "Drop"),
        ({}, LOADED_LAZY, "lazy", None, None),
        ({"use_lazy_mode": True}, LOADED_EAGER, "eager", None, "gaudi-ext run"),
        ({"use_lazy_mode": False}, LOADED_LAZY, "lazy", None, "PT_HPU_LAZY_MODE=0"),
        ({}, replace(LOADED_EAGER, lazy_mode_variable="1"), "eager", None, "already loaded"),
        ({}, variable("1"), "lazy", None, None),
        ({"use_lazy_mode": False}, variable("1"), "lazy", None, "PT_HPU_LAZY_MODE=1"),
        ({"use_lazy_mode": True}, variable("0"), "eager", None, "PT_HPU_LAZY_MODE=0"),
        ({"use_lazy_mode": True}, GAUDI, "lazy", None, None),
        ({"use_lazy_mode": False}, replace(GAUDI, sdk_version=(1, 20)), "eager", None, None),
        ({}, GAUDI, "eager", None, None),
        ({}, replace(GAUDI, sdk_version=None), "eager", None, None),
        ({}, replace(GAUDI, sdk_version=(1, 20)), "lazy", None, None),
        ({"use_lazy_mode": True}, LAPTOP, "eager", None, "--use_lazy_mode"),
        (
            {"torch_compile": True},
            replace(LAPTOP, lazy_mode_variable="1"),
            "compile",
            "inductor",
            None,
        ),
        (
            {"torch_compile": True, "compile_backend": "hpu_backend"},
            LAPTOP,
            "compile",
            "inductor",
            "hpu_b",
        ),
    ],
)
def test_mode(options, host, mode, backend, notice):
    made = plan(host, **options)
    assert (made.mode, made.compile_backend) == (mode, backend)
    if made.device == "hpu":
        assert made.sdk_mode == ("lazy" if mode == "lazy" else "eager")
    assert_notice(made, notice)


@pytest.mark.parametrize(
    ("options", "host", "message"),
    [
        ({"use_habana": True}, NO_CARD, "finds no card.*--use_cpu"),
        ({"torch_compile": True}, variable("1"), "--torch_compile.*PT_HPU_LAZY_MODE=1"),
        ({"torch_compile": True}, LOADED_LAZY, "--torch_compile.*already loaded in lazy"),
        ({}, variable("true"), "PT_HPU_LAZY_MODE='true'"),
        ({"fsdp": True, "use_lazy_mode": True}, GAUDI, "FSDP.*--use_lazy_mode False"),
        ({}, replace(GAUDI, local_ranks=9), "9 processes.*this machine has 8"),
        ({}, replace(GAUDI, cards=None, local_ranks=3, visible_modules=2), "MODULES names 2"),
        ({"fp8": True}, LAPTOP, "--fp8 needs a Gaudi"),
    ],
)
def test_errors(options, host, message):
    with pytest.raises(GaudiError, match=message):
        plan(host, **options)


def test_the_fallback_is_one_warning_that_names_all_that_goes_unused():
    made = plan(LAPTOP, FUSED, use_habana=True, use_lazy_mode=True, ddp_backend="hccl")
    (notice,) = made.notices
    assert all(name in notice for name in ("not installed", "--use_lazy_mode", "hccl", *FUSED))
    assert not made.fused_adam
    assert not made.fused_clip_norm


LISTS = {"autocast_bf16_ops": ["mm", "mul"], "autocast_fp32_ops": ["exp"]}
DECLARED = OpLists(("mm", "mul"), ("exp",))
BF16 = {"mixed_precision": "bf16"}


@pytest.mark.parametrize(
    ("config", "options", "precision", "declared", "notice"),
    [
        (LISTS, BF16, "bf16", DECLARED, None),
        ({**LISTS, "use_torch_autocast": True}, {}, "bf16", DECLARED, None),
        (LISTS, {}, "no", OpLists(), None),
        ({}, BF16, "bf16", OpLists(), None),
        ({"autocast_bf16_ops": ["mm"]}, BF16, "bf16", OpLists(("mm",), None), None),
        ({"autocast_fp32_ops": []}, BF16, "bf16", OpLists(None, ()), None),
        (LISTS, {**BF16, "cpu_amp": True}, "bf16", OpLists(), "cpu_amp"),
        (LISTS, {**BF16, "deepspeed": True}, "bf16", OpLists(), "autocast_bf16_ops (DeepSpeed"),
        ({"use_torch_autocast": True}, {"deepspeed": True}, "no", OpLists(), "use_torch_autocast"),
        ({"use_torch_autocast": True}, {"use_cpu": True}, "no", OpLists(), "use_torch_autocast"),
    ],
)
def test_autocast(config, options, precision, declared, notice):
    made = plan(GAUDI, config, **options)
    assert (made.mixed_precision, made.autocast_ops) == (precision, declared)
    assert_notice(made, notice)


def test_an_fp32_operator_leaves_the_sdks_list_and_the_users():
    config = {"autocast_fp32_ops": ["bmm"]}
    bf16 = plan(GAUDI, config, **BF16).autocast_ops.bf16
    assert "bmm" not in bf16
    assert {"linear", "addbmm"} <= set(bf16)
    exported = replace(GAUDI, user_ops=OpLists(("sin", "bmm")))
    assert plan(exported, config, **BF16).autocast_ops.bf16 == ("sin",)


def test_a_config_that_replaces_the_users_variable_says_so():
    made = plan(replace(GAUDI, user_ops=OpLists(("sin",))), LISTS, **BF16)
    assert_notice(made, "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST")


@pytest.mark.parametrize("source", ["declared_ops", "user_ops"])
def test_lists_come_too_late_unless_they_are_in_force(source):
    same = replace(LOADED_EAGER, **{source: OpLists(("mul", "mm"), ("exp",))})
    assert plan(same, LISTS, **BF16).notices == ()
    for other in (OpLists(), OpLists(("mm",), ("exp",)), OpLists(("mm", "mul"))):
        with pytest.raises(GaudiError, match=r"too late.*gaudi-ext run"):
            plan(replace(LOADED_EAGER, **{source: other}), LISTS, **BF16)


def test_lists_left_by_an_earlier_config_are_named():
    assert_notice(plan(replace(LOADED_EAGER, declared_ops=DECLARED), **BF16), "earlier")


@pytest.mark.parametrize(
    ("config", "options", "adam", "clip", "notice"),
    [
        (None, {}, True, True, None),
        ({}, {}, False, False, None),
        (None, {"chosen_optimizer": "--optim sgd"}, False, True, None),
        (FUSED, {"chosen_optimizer": "--optim sgd"}, False, True, "--optim sgd wins"),
        (FUSED, {"clips_gradients": False}, True, False, None),
        (FUSED, {"fsdp": True}, False, False, "FSDP"),
        (FUSED, {"deepspeed": True}, True, False, "DeepSpeed"),
        (FUSED, {"mixed_precision": "fp16"}, True, False, "fp16"),
    ],
)
def test_fused_kernels(config, options, adam, clip, notice):
    made = plan(GAUDI, config, **options)
    assert (made.fused_adam, made.fused_clip_norm) == (adam, clip)
    assert_notice(made, notice)


def test_a_late_config_changes_only_what_depends_on_it():
    early = plan(use_lazy_mode=True)
    late = revise_plan(early, Options(), GaudiConfig(use_torch_autocast=True), LOADED_LAZY)
    assert (late.mixed_precision, late.fused_adam) == ("bf16", False)
    assert dict(late.reasons)["mode"] == "--use_lazy_mode"


def test_a_plan_is_frozen_prints_its_reasons_and_is_plain_data():
    made = plan(GAUDI, LISTS, use_lazy_mode=True, **BF16)
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.mode = "eager"
    assert ["mode", "lazy", "--use_lazy_mode"] in [line.split() for line in str(made).splitlines()]
    assert plan_from_data(plan_to_data(made)) == made
