import pytest

from optimum_gaudi_ext.planning.inputs import OpLists, Options
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION, Run, SpeedFlags, effective_flags

LAZY = Plan(device="hpu", mode="lazy", mixed_precision="bf16")
EAGER, COMPILE = Plan(device="hpu"), Plan(device="hpu", mode="compile")
FUSED = {"attn_implementation": FUSED_ATTENTION}


def effective(flags, plan, run=None, **options):
    return effective_flags(SpeedFlags(**flags), plan, Options(**options), run or Run())


@pytest.mark.parametrize(
    ("flags", "plan", "run", "attention"),
    [
        ({}, EAGER, Run(), FUSED_ATTENTION),
        ({"attn_implementation": "sdpa"}, EAGER, Run(), "sdpa"),
        ({}, EAGER, Run(fused_attention=False), None),
        ({}, Plan(), Run(), None),
        (FUSED, Plan(device="hpu", autocast_ops=OpLists(("mm",))), Run(), FUSED_ATTENTION),
    ],
)
def test_fused_attention_is_the_quiet_default(flags, plan, run, attention):
    assert effective(flags, plan, run) == (SpeedFlags(attn_implementation=attention), [])


@pytest.mark.parametrize(
    ("name", "others", "works", "fails", "why"),
    [
        ("use_hpu_graphs_for_training", {}, (LAZY,), (EAGER,), "--use_lazy_mode"),
        (
            "use_hpu_graphs_for_training",
            {},
            (LAZY, Run(fused_attention=None)),
            (LAZY, Run(fused_attention=False)),
            FUSED_ATTENTION,
        ),
        ("pipelining_fwd_bwd", {}, (LAZY,), (Plan(),), "no Gaudi"),
        (
            "max_hpu_graphs",
            {"use_hpu_graphs_for_training": True},
            (LAZY,),
            (COMPILE,),
            "needs HPU graphs",
        ),
        ("flash_attention_fast_softmax", {}, (LAZY,), (EAGER,), "--bf16"),
        (
            "flash_attention_recompute",
            {},
            (EAGER,),
            (EAGER, Run(fused_attention=False)),
            FUSED_ATTENTION,
        ),
        ("use_regional_compilation", {}, (COMPILE,), (LAZY,), "--torch_compile"),
        ("use_compiled_autograd", {}, (COMPILE,), (COMPILE, Run(processes=2)), "one process"),
        ("ignore_eos", {}, (Plan(), Run(generates=True)), (LAZY,), "--predict_with_generate"),
    ],
)
def test_a_flag_works_or_says_what_it_needs(name, others, works, fails, why):
    flags = {name: True, **others}
    speed, notices = effective(flags, *works)
    assert (getattr(speed, name), notices) == (True, [])
    speed, (notice,) = effective(flags, *fails)
    assert not getattr(speed, name)
    assert f"--{name}" in notice
    assert why in notice


def test_all_that_goes_unused_is_one_notice():
    flags = {
        "minimize_memory": True,
        "use_hpu_graphs_for_training": True,
        "profiling_warmup_steps": 2,
    }
    speed, (notice,) = effective(flags, LAZY, deepspeed=True)
    assert speed == SpeedFlags(**FUSED)
    assert all(f"--{name}" in notice for name in flags)
