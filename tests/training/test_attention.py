"""Fused attention on the HPU, against eager attention on the CPU."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from optimum_gaudi_ext import GaudiError, GaudiTrainer, GaudiWarning
from optimum_gaudi_ext.runtime import card
from tests.support import tiny

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def network(kind):
    torch.manual_seed(0)
    if kind == "sliding":
        config = transformers.MistralConfig(**SIZES, **HEADS, sliding_window=3)
        return transformers.MistralForCausalLM(config)
    if kind == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_attention_heads=4))
    return tiny.model(kind)


def batch(layout):
    ids = torch.randint(1, 64, (3, 10), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(10) < torch.tensor([[10], [6], [2]])).long()
    if layout == "packed":
        positions = torch.tensor([0, 1, 2, 3, 0, 1, 0, 1, 2, 3]).expand(3, -1)
        return {"input_ids": ids, "position_ids": positions, "use_cache": False}
    masks = {"right": mask, "left": mask.flip(1), "none": None}
    return {"input_ids": ids, "attention_mask": masks[layout]}


def output_and_gradients(model, inputs):
    inputs = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in inputs.items()}
    logits = model.eval()(**inputs).logits
    assert logits.isfinite().all()
    if inputs.get("attention_mask") is not None:
        logits = logits * inputs["attention_mask"][..., None]
    logits.square().mean().backward()
    return logits.cpu(), {name: weight.grad.cpu() for name, weight in model.named_parameters()}


def spy_on_the_kernel():
    return mock.patch.object(card, "fused_attention", wraps=card.fused_attention)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(
            (kind, layout)
            for kind in ("gpt2", "llama", "sliding")
            for layout in ("none", "right", "left", "packed")
        ),
        ("bert", "right"),
        ("bert", "none"),
    ],
)
def test_it_equals_eager_attention(kind, layout):
    eager = network(kind)
    fused = tiny.trainer(copy.deepcopy(eager)).model
    eager.set_attn_implementation("eager")
    with spy_on_the_kernel() as kernel:
        found = output_and_gradients(fused, batch(layout))
    assert kernel.call_count == 2
    tiny.assert_same(found, output_and_gradients(eager, batch(layout)), tolerance=1e-5)


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["llama", "t5"])  # T5's position bias needs its gradient.
def test_training_with_left_padding_equals_the_cpu(kind):
    options = tiny.causal_options("left")
    found = tiny.outcome(
        tiny.trainer(tiny.model(kind, pad_token_id=0), options=options, **tiny.SGD)
    )
    expected = tiny.on_cpu(tiny.model(kind, pad_token_id=0), options, **tiny.SGD)
    tiny.assert_same(found, expected, tolerance=1e-4)


@pytest.mark.hpu
def test_the_flash_flags_reach_the_kernel_in_recomputed_layers_too():
    names = ("recompute", "fast_softmax", "causal_mask")
    flags = {f"flash_attention_{name}": True for name in names}
    trainer = tiny.trainer(tiny.model("llama"), bf16=True, gradient_checkpointing=True, **flags)
    with spy_on_the_kernel() as kernel:
        found = tiny.outcome(trainer)
    settings = [(call.args[0].dtype, *call.args[3:6], *call.args[7:]) for call in kernel.mock_calls]
    assert settings == [(torch.bfloat16, None, 0.0, True, "fast", True)] * 16
    tiny.assert_same(found["losses"], tiny.on_cpu(tiny.model("llama"))["losses"], tolerance=2e-2)


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["llama", "sliding"])
def test_the_causal_flag_keeps_the_results_and_refuses_left_padding(kind):
    flags = {"flash_attention_causal_mask": True, **tiny.SGD}
    found = tiny.outcome(tiny.trainer(network(kind), **flags))
    tiny.assert_same(found, tiny.on_cpu(network(kind), **tiny.SGD), tolerance=1e-5)
    with pytest.raises(GaudiError, match="padded on the right"):
        tiny.trainer(network(kind), options=tiny.causal_options("left"), **flags).train()


class OwnLoader(GaudiTrainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)


class OwnBatches(GaudiTrainer):
    def get_train_dataloader(self):
        return [self.data_collator(self.train_dataset[:4])] * 4


def flipping(base):
    class PadsOnTheLeft(base):
        def compute_loss(self, model, inputs, **_):
            mask = torch.arange(12, device=inputs["input_ids"].device).expand(4, -1) > 3
            labels = inputs["input_ids"].masked_fill(~mask, -100)
            return model(input_ids=inputs["input_ids"], attention_mask=mask, labels=labels).loss

    return PadsOnTheLeft


@pytest.mark.hpu
def test_the_causal_flag_checks_a_subclasses_own_loader():
    def trainer(trainer_class, **flags):
        return tiny.trainer(network("llama"), trainer_class, tiny.causal_options("left"), **flags)

    with pytest.raises(GaudiError, match="padded on the right"):
        trainer(OwnLoader, flash_attention_causal_mask=True).train()
    with pytest.warns(GaudiWarning, match="can be checked only in a plain DataLoader"):
        found = tiny.outcome(trainer(OwnBatches, flash_attention_causal_mask=True))
    tiny.assert_same(found, tiny.outcome(trainer(OwnBatches)))


@pytest.mark.hpu
@pytest.mark.parametrize("flag", [True, False])
def test_a_mask_that_a_loss_brings_itself_is_applied(flag):
    keys = ("input_ids", "labels", "attention_mask")[: 2 + flag]
    options = {"train_dataset": [{key: record[key] for key in keys} for record in tiny.records()]}
    flags = {"flash_attention_causal_mask": flag, **tiny.SGD}
    found = tiny.outcome(tiny.trainer(network("llama"), flipping(GaudiTrainer), options, **flags))
    stock = flipping(transformers.Trainer)
    expected = tiny.on_cpu(network("llama"), options, trainer_class=stock, **tiny.SGD)
    tiny.assert_same(found, expected, tolerance=1e-5)


@pytest.mark.hpu
@pytest.mark.parametrize("own_mask", [False, True])
def test_the_kernel_trains_with_a_finite_additive_mask(own_mask):
    model, inputs = tiny.trainer(network("llama")).model, batch("left")
    if own_mask:
        inputs["attention_mask"] = torch.full((3, 1, 10, 10), -torch.inf).triu(1)
    with spy_on_the_kernel() as kernel:
        model.train()(**{name: values.to("hpu") for name, values in inputs.items()})
    mask = kernel.call_args.args[3]
    assert mask.dtype == torch.float32
    assert -torch.inf < mask.min() < -1e30


@pytest.mark.hpu
def test_the_users_choice_of_attention_wins_and_saved_models_open_anywhere():
    def in_use(model, **flags):
        return tiny.trainer(model, **flags).model.config._attn_implementation

    tiny.arguments(attn_implementation="gaudi_fused_sdpa")
    tiny.trainer().save_model("saved")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load("saved").config._attn_implementation == "sdpa"
    assert in_use(load("saved", attn_implementation="gaudi_fused_sdpa")) == "gaudi_fused_sdpa"
    assert in_use(load("saved", attn_implementation="eager")) == "eager"
    assert in_use(load("saved"), attn_implementation="sdpa") == "sdpa"

    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=8, hidden_size=8))
    assert in_use(bloom) == "eager"
    with pytest.warns(GaudiWarning, match="can't take fused attention"):
        in_use(bloom, attn_implementation="gaudi_fused_sdpa")
