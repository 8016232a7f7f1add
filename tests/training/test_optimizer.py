"""A run changes machines: checkpoints move between the fused AdamW and torch's."""

import pytest
import torch

from tests.support import tiny

# The two differ only in where epsilon enters, so keep that out of sight.
FLAGS = {"adam_epsilon": 1e-12, "adam_beta1": 0.8, "adam_beta2": 0.9, "weight_decay": 0.2}
FLAGS |= {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}


def network(frozen_norms):
    model = tiny.model("llama")
    for name, weight in model.named_parameters():
        weight.requires_grad_(not (frozen_norms and "norm" in name))
    return model


@pytest.mark.hpu
@pytest.mark.parametrize("frozen_norms", [False, True], ids=["two groups", "one empty group"])
@pytest.mark.parametrize("first", ["fused", "torch"])
def test_there_and_back_equals_an_unbroken_run(first, frozen_norms):
    tiny.arguments(use_lazy_mode=True)
    expected = tiny.on_cpu(network(frozen_norms), **FLAGS, output_dir="unbroken")

    def leg(kind, folder, resume):
        make = tiny.trainer if kind == "fused" else tiny.stock_trainer
        trainer = make(network(frozen_norms), **FLAGS, output_dir=folder, use_cpu=kind == "torch")
        return tiny.outcome(trainer, resume_from_checkpoint=resume)

    leg(first, "one", None)
    leg("torch" if first == "fused" else "fused", "two", "one/checkpoint-2")
    tiny.assert_same(leg(first, "three", "two/checkpoint-4"), expected, tolerance=2e-4)
    saved = torch.load("three/checkpoint-6/optimizer.pt", weights_only=True)
    assert {int(state["step"]) for state in saved["state"].values()} == {6}


@pytest.mark.hpu
def test_the_users_values_reach_each_decay_group():
    groups = tiny.trainer(**FLAGS).create_optimizer().param_groups
    values = [(group["betas"], group["eps"], group["weight_decay"]) for group in groups]
    assert values == [((0.8, 0.9), 1e-12, 0.2), ((0.8, 0.9), 1e-12, 0.0)]
