"""A kernel that is wrong on this card is left out before it trains."""

import json
import os
import warnings
from unittest import mock

import pytest
import torch

from optimum_gaudi_ext import GaudiAccelerator, GaudiError, GaudiWarning
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.simulator import read_counts
from tests.modeling.common import applied
from tests.support import architectures, tiny
from tests.support.processes import environment, gaudi_ext, script

KERNELS = {"fused_attention", "fused_rms_norm", "fused_rotary", "fused_experts"}
LAZY = {"use_lazy_mode": True}  # Eager mode has no kernel for experts.


def raises(result):
    raise RuntimeError("synNodeCreateWithId failed")


FAULTS = {
    "result": lambda result: result.roll(1, -1),
    "gradient": lambda result: 2 * result - result.detach(),
    "result differs from the stock one by nan": lambda result: result * torch.nan,
    "raised RuntimeError: synNode": raises,
}


def broken(kernel, fault="result"):
    right = getattr(card, kernel)
    return mock.patch.object(card, kernel, lambda *given: FAULTS[fault](right(*given)))


def mixture():
    return architectures.build("mixtral", num_hidden_layers=1, initializer_range=0.1)


def in_use(plan):
    return applied(plan) & KERNELS


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [*zip(sorted(KERNELS), FAULTS, strict=True), ("fused_rotary", "result")],
)
def test_a_faulty_kernel_is_left_out_with_one_warning(kernel, fault):
    with broken(kernel, fault), pytest.warns(GaudiWarning) as heard:
        found = tiny.outcome(trainer := tiny.trainer(mixture(), **LAZY, **tiny.SGD))
    (warning,) = tiny.our_warnings(heard)
    assert kernel in warning
    assert fault in warning
    assert in_use(trainer.gaudi_plan) == KERNELS - {kernel}
    tiny.assert_same(found, tiny.on_cpu(mixture(), **tiny.SGD), tolerance=1e-4)


@pytest.mark.hpu
def test_a_kernel_that_is_wrong_only_in_bf16_and_with_a_mask():
    right = card.fused_attention

    def kernel(query, key, value, mask, *rest):
        return right(query, key, value, None if query.dtype == torch.bfloat16 else mask, *rest)

    with mock.patch.object(card, "fused_attention", kernel):
        with pytest.warns(GaudiWarning, match="padded"):
            model = GaudiAccelerator(mixed_precision="bf16").prepare(tiny.model("llama"))
        assert model.config._attn_implementation == "sdpa"
        with pytest.raises(GaudiError, match="fused_attention"):
            tiny.trainer(tiny.model("llama"), bf16=True, gaudi_strict=True)


@pytest.mark.hpu
def test_a_kernel_that_is_causal_whenever_it_has_no_mask():
    right = card.fused_attention

    def kernel(query, key, value, mask, dropout, _, *rest):
        return right(query, key, value, mask, dropout, mask is None, *rest)

    with mock.patch.object(card, "fused_attention", kernel), pytest.warns(match="unmasked"):
        GaudiAccelerator().prepare(tiny.model())


@pytest.mark.hpu(ranks=2)
def test_a_fault_on_one_rank_leaves_the_kernel_out_on_all():
    right = card.fused_rotary
    wrong = (lambda *given: -right(*given)) if os.environ["RANK"] == "1" else right
    with mock.patch.object(card, "fused_rotary", wrong), warnings.catch_warnings():
        warnings.simplefilter("ignore", GaudiWarning)
        assert in_use(tiny.trainer(mixture(), **LAZY).gaudi_plan) == KERNELS - {"fused_rotary"}


@pytest.mark.simulated
def test_it_runs_once_and_draws_on_no_generator():
    def states():
        return [torch.get_rng_state(), torch.hpu.get_rng_state()]

    accelerator, models = GaudiAccelerator(mixed_precision="bf16", **LAZY), [mixture(), mixture()]
    before, reads = states(), []
    for model in models:
        accelerator.prepare(model)
        reads.append(read_counts().host_reads)
    tiny.assert_same(states(), before)
    assert in_use(accelerator.gaudi_plan) == KERNELS
    assert 0 < reads[0] == reads[1]


DOCTOR_WITH_A_WRONG_KERNEL = """
    import sys
    from unittest import mock

    if "-c" in sys.orig_argv:  # The process that loads the SDK.
        mock.patch("optimum_gaudi_ext.runtime.card.fused_rotary", lambda x, *_: x).start()
"""


@pytest.mark.compat
def test_doctor_prints_the_table():
    script(DOCTOR_WITH_A_WRONG_KERNEL, "sitecustomize.py")
    env = {"PYTHONPATH": os.pathsep.join([os.getcwd(), environment(True)["PYTHONPATH"]])}
    flags = ("--kernels", "--json", "--bf16", "--torch_compile")
    result = gaudi_ext("doctor", *flags, simulated=True, env=env, status=1)
    report = json.loads(result.stdout)
    usable = {name: kernel["usable"] for name, kernel in report["kernels"].items()}
    assert usable == {name: name != "fused_rotary" for name in (*KERNELS, "fused_ctc")}
    assert "kernel" in [problem["kind"] for problem in report["problems"]]
