"""Mixtures of experts, against the stock loop over the experts on the CPU."""

import copy
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from optimum_gaudi_ext.modeling.experts import STATIC_EXPERTS, static_experts
from optimum_gaudi_ext.modeling.fused_experts import FUSED_EXPERTS
from optimum_gaudi_ext.modeling.short_routers import SHORT_ROUTERS
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.simulator import read_counts
from tests.modeling.common import applied
from tests.support import architectures, tiny
from tests.support.counting import InSteps

BLOCKED = {"skip_replacements": ["fused_experts"]}
both_forms = pytest.mark.parametrize("form", [{}, BLOCKED], ids=["fused", "blocked"])


def mixture(name="mixtral", **settings):
    return architectures.build(name, num_hidden_layers=2, initializer_range=0.1, **settings)


def layer_and_inputs(tokens, count, k, favoured):
    """The first `favoured` experts get every token."""
    torch.manual_seed(0)
    layer = MixtralExperts(
        MixtralConfig(hidden_size=16, intermediate_size=24, num_local_experts=count)
    )
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    shares, chosen = (torch.rand(tokens, count) + (torch.arange(count) < favoured)).topk(k)
    return layer, (torch.randn(tokens, 16, requires_grad=True), chosen, shares.requires_grad_())


@pytest.mark.parametrize("favoured", [0, 1, 4])
@pytest.mark.parametrize(("tokens", "count", "k"), [(1, 8, 2), (37, 5, 5), (101, 64, 4), (9, 4, 1)])
def test_no_routing_drops_a_token(tokens, count, k, favoured):
    assert_like_the_loop(*layer_and_inputs(tokens, count, k, favoured))


@pytest.mark.parametrize("name", ["gpt_oss", "ergo"], ids=["biased", "ungated and normalised"])
def test_other_kinds_of_experts(name):
    layer = next(filter(STATIC_EXPERTS.matches, architectures.build(name).modules()))
    layer.config._experts_implementation_internal = "eager"
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    _, (_, chosen, shares) = layer_and_inputs(23, len(layer.down_proj), 2, favoured=1)
    x = torch.randn(23, layer.down_proj.shape[-1], requires_grad=True)
    assert_like_the_loop(layer, (x, chosen, shares))


def assert_like_the_loop(layer, inputs):
    leaves = (inputs[0], inputs[2], *layer.parameters())
    found, expected = (
        [result, *torch.autograd.grad(result.square().sum(), leaves)]
        for result in (static_experts(layer, *inputs), layer(*inputs))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_64_experts_cost_twice_the_needed_arithmetic_and_one_more_forward_pass():
    layer, inputs = layer_and_inputs(512, 64, 4, favoured=0)
    flops = []
    for run in (static_experts, MixtralExperts.forward):
        with FlopCounterMode(display=False) as counter:
            run(layer, *inputs).sum().backward()
        flops.append(counter.get_total_flops())
    assert 3 * flops[0] == 2 * 4 * flops[1]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "flags", "fused"),
    [
        ("mixtral", {}, True),
        ("mixtral", {**BLOCKED, "gradient_checkpointing": True}, False),
        ("qwen2_moe", {"gradient_checkpointing": True}, True),  # It has a shared expert.
        ("qwen2_moe", {**BLOCKED, "use_hpu_graphs_for_training": True}, False),
        ("gpt_oss", {}, False),  # It has biases.
    ],
    ids=str,
)
def test_they_train_with_a_router_loss_no_read_and_no_late_graph(name, flags, fused):
    model = mixture(name, output_router_logits=True, router_aux_loss_coef=0.5)
    trainer = tiny.trainer(copy.deepcopy(model), use_lazy_mode=True, **tiny.SGD, **flags)
    counted = InSteps(trainer)
    with mock.patch.object(card, "fused_experts", wraps=card.fused_experts) as kernel:
        found = tiny.outcome(trainer)
    tiny.assert_same(found, tiny.on_cpu(model, **tiny.SGD), tolerance=1e-4)
    assert (kernel.called, sum(counted.reads[1:]), counted.graphs[-1]) == (fused, 0, 0)


@pytest.mark.simulated
def test_uncompiled_the_sdks_operator_runs_every_expert_on_every_token():
    tiny.arguments()
    layer, inputs = layer_and_inputs(9, 8, 2, favoured=0)
    expected = layer(*inputs)
    x, chosen, shares = (one.to("hpu") for one in inputs)
    lists = [list(weight.to("hpu")) for weight in (layer.gate_up_proj, layer.down_proj)]
    before = read_counts().operators
    found = card.fused_experts(x, chosen, shares, *lists, True, "silu", 0, 7)
    assert read_counts().operators - before > 2 * 8
    torch.testing.assert_close(found.cpu(), expected)
    with pytest.raises(RuntimeError, match="out of bounds"):
        card.fused_experts(x, chosen, shares, *(one[4:] for one in lists), True, "silu", 4, 7)


@pytest.mark.simulated
def test_both_forms_compile_whole_and_the_kernel_runs_only_compiled():
    tiny.arguments()
    stock = mixture(num_local_experts=3).model.layers[0].mlp
    forms = [copy.deepcopy(stock).to("hpu") for _ in range(2)]
    stock.experts.config._experts_implementation_internal = "eager"
    for block in forms:
        STATIC_EXPERTS.apply(block.experts)
        assert SHORT_ROUTERS.matches(block.gate)
        SHORT_ROUTERS.apply(block.gate)
    assert FUSED_EXPERTS.matches(forms[1].experts)
    FUSED_EXPERTS.apply(forms[1].experts)
    tokens = torch.randn(2, 9, stock.gate.hidden_dim)

    def twice(block, x):
        return checkpoint(block, block(x), use_reentrant=False)

    def measured(run, block):
        x = tokens.to(block.gate.weight.device).requires_grad_()
        before, result = read_counts().operators, run(block, x)
        found = result, *torch.autograd.grad(result.sum(), [x, *block.parameters()])
        return read_counts().operators - before, [one.cpu() for one in found]

    compiled = torch.compile(twice, backend="hpu_backend", fullgraph=True)
    runs = [measured(run, block) for run in (twice, compiled) for block in forms]
    operators, results = zip(*runs, strict=True)
    torch.testing.assert_close(results, [measured(twice, stock)[1]] * 4, rtol=1e-4, atol=1e-4)
    assert operators[0] == operators[1], "uncompiled, it is the static form"
    assert operators[3] < operators[2] / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "settings", "is_short"),
    [
        ("mixtral", {}, True),
        ("qwen3_moe", {"norm_topk_prob": True}, True),
        ("qwen3_moe", {"norm_topk_prob": False}, False),
        ("gpt_oss", {}, False),
    ],
    ids=str,
)
def test_a_router_that_chooses_first_gives_the_stock_shares(name, settings, is_short, dtype):
    model = mixture(name, **settings).to(dtype)
    routers = list(filter(SHORT_ROUTERS.matches, model.modules()))
    assert len(routers) == 2 * is_short
    for router in routers:
        x = torch.randn(3, 5, router.hidden_dim, dtype=dtype)
        expected = router(x)
        SHORT_ROUTERS.apply(router)
        torch.testing.assert_close(router(x), expected)


@pytest.mark.hpu
@both_forms
def test_lora_on_the_experts_in_bf16(form):
    lora = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"])
    lora.init_lora_weights, lora.task_type = False, "CAUSAL_LM"
    model = get_peft_model(mixture(), lora)
    flags = {**tiny.SGD, "learning_rate": 0.02}
    on_the_card = {"bf16": True, "use_lazy_mode": True}
    found = tiny.outcome(tiny.trainer(copy.deepcopy(model), **on_the_card, **flags, **form))
    tiny.assert_same(found, tiny.on_cpu(model, **flags), tolerance=5e-2)


@pytest.mark.hpu
@pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "eager"])
def test_more_experts_than_one_call_takes_and_a_saved_model_is_a_stock_one(lazy):
    flags = {**tiny.SGD, "max_steps": 2}
    trainer = tiny.trainer(mixture(num_local_experts=70), use_lazy_mode=lazy, **flags)
    assert ("fused_experts" in applied(trainer.gaudi_plan)) == lazy
    found, expected = tiny.outcome(trainer), tiny.on_cpu(mixture(num_local_experts=70), **flags)
    tiny.assert_same(found, expected, tolerance=1e-4)
    trainer.save_model("saved")
    assert "gaudi" not in Path("saved/config.json").read_text()
    saved = AutoModelForCausalLM.from_pretrained("saved").state_dict()
    tiny.assert_same(saved, expected["weights"], tolerance=1e-4)


@pytest.fixture
def _one_process():
    Path("expected").write_bytes(pickle.dumps(tiny.on_cpu(mixture(), **tiny.SGD)))


@pytest.mark.hpu(ranks=2)
@pytest.mark.usefixtures("_one_process")
@both_forms
@pytest.mark.parametrize(
    "engine",
    [
        {"use_lazy_mode": True},
        pytest.param({"fsdp": True, "fsdp_config": {"version": 2}}, marks=pytest.mark.compat),
    ],
    ids=["DDP", "FSDP"],
)
def test_on_two_ranks(form, engine):
    flags = {**tiny.SGD, **form, **engine, "per_device_train_batch_size": 2}
    found = tiny.outcome(tiny.trainer(mixture(), **flags))
    tiny.assert_same(found, pickle.loads(Path("expected").read_bytes()), tolerance=1e-4)
