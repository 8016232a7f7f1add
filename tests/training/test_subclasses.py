"""Other people's trainers on the mixin, and the replacements that their models get."""

import pytest
import torch
from transformers import Trainer

from optimum_gaudi_ext import (
    GaudiAccelerator,
    GaudiError,
    GaudiTrainer,
    GaudiTrainerMixin,
    TrainerTraits,
)
from tests.support import tiny
from tests.support.runs import EVERY_STEP, steps_in

FUSED = "gaudi_fused_sdpa"


class Distilling(Trainer):
    """Its attributes have names that a mixin could want too."""

    def __init__(self, *positional, **keywords):
        super().__init__(*positional, **keywords)
        self.teacher = tiny.model("llama").to(self.args.device).eval()
        self._steps = self._metrics = self._loss = self._flags = self._checkpoints = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            target = self.teacher(**inputs).logits
        return torch.nn.functional.mse_loss(model(**inputs).logits, 2 * target)


class GaudiDistilling(GaudiTrainerMixin, Distilling):
    gaudi_traits = TrainerTraits(extra_models=("teacher",))


def applied(plan):
    return {name for name, is_applied, _ in plan.replacements if is_applied}


@pytest.mark.hpu
def test_a_declared_extra_model_is_prepared_and_the_trainer_equals_its_base():
    args = tiny.arguments(use_lazy_mode=True, **tiny.SGD)
    trainer = GaudiDistilling(tiny.model("llama"), args, train_dataset=tiny.records())
    assert trainer.teacher.config._attn_implementation == FUSED
    found = tiny.outcome(trainer)
    expected = tiny.on_cpu(tiny.model("llama"), trainer_class=Distilling, **tiny.SGD)
    tiny.assert_same(found, expected, tolerance=1e-5)


class Judged(Trainer):
    """It declares none of its models: one is in a module of its own, and one stays on the host."""

    def __init__(self, *positional, **keywords):
        super().__init__(*positional, **keywords)
        holder = torch.nn.ModuleDict({"inner": tiny.model("llama", intermediate_size=40)})
        self.judges = {"card": holder.to(self.args.device).eval()}
        self.on_the_host = tiny.model("llama").eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            target = self.judges["card"]["inner"](**inputs).logits
            target += self.on_the_host(inputs["input_ids"].cpu()).logits.to(target.device)
        return torch.nn.functional.mse_loss(model(**inputs).logits, target)

    def _get_last_hidden_state(self, *, outputs):
        """TRL has a method of this name, which the mixin wraps."""
        return outputs[-1]


@pytest.mark.hpu
@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_an_undeclared_model_is_prepared_too(mode):
    ours = type("Ours", (GaudiTrainerMixin, Judged), {})
    trainer = tiny.trainer(tiny.model("llama"), ours, **tiny.MODES[mode], **tiny.SGD)
    found = tiny.outcome(trainer)
    assert trainer.judges["card"]["inner"].config._attn_implementation == FUSED
    assert trainer._get_last_hidden_state(outputs=[1, 2]) == 2
    tiny.assert_same(
        found, tiny.on_cpu(tiny.model("llama"), trainer_class=Judged, **tiny.SGD), 1e-5
    )


class OnPairs(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        tokens, labels = inputs
        return model(tokens, labels=labels).loss


class GaudiOnPairs(OnPairs, GaudiTrainer):
    pass


def as_a_pair(rows):
    return [torch.stack([row[key] for row in rows]) for key in ("input_ids", "labels")]


@pytest.mark.hpu
def test_a_batch_may_be_a_list():
    options = {"data_collator": as_a_pair}
    trainer = tiny.trainer(None, GaudiOnPairs, options, use_lazy_mode=True, **tiny.SGD)
    found = tiny.outcome(trainer)
    tiny.assert_same(found, tiny.on_cpu(None, options, trainer_class=OnPairs, **tiny.SGD), 1e-5)


class OnTokens(GaudiTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs, labels=inputs).loss


def test_a_batch_may_be_one_tensor():
    options = {"data_collator": lambda rows: as_a_pair(rows)[0]}
    found = tiny.outcome(tiny.trainer(tiny.model("llama"), OnTokens, options))
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in tiny.records()]
    tiny.assert_same(found, tiny.on_cpu(tiny.model("llama"), {"train_dataset": rows}), 1e-5)


class PassesAllOn(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class PassesKeywordsOn(Trainer):
    def __init__(self, alpha=1, tokenizer=None, **kwargs):
        super().__init__(processing_class=tokenizer, **kwargs)


@pytest.mark.parametrize("base", [PassesAllOn, PassesKeywordsOn])
def test_a_constructor_need_not_name_the_arguments(base):
    combined, tokenizer = type("Combined", (GaudiTrainerMixin, base), {}), tiny.padding_tokenizer()
    trainer = tiny.trainer(
        None, combined, {"tokenizer": tokenizer}, save_total_limit=1, **EVERY_STEP
    )
    trainer.train()
    assert (steps_in(), trainer.processing_class) == ([4], tokenizer)
    assert combined(model=tiny.model()).args.gaudi_plan.device == "cpu"
    if base is PassesAllOn:
        assert combined(tiny.model(), trainer.args).args is trainer.args


@pytest.mark.hpu
def test_the_plan_says_what_was_replaced_and_each_replacement_has_a_switch():
    whole = tiny.trainer(tiny.model("llama")).gaudi_plan
    assert {"fused_attention", "fused_rms_norm", "fused_rotary"} <= applied(whole)
    assert "applied to 5 modules" in str(whole)
    assert "no module of this model matches" in str(tiny.trainer().gaudi_plan)
    for name in applied(whole):
        plan = tiny.trainer(tiny.model("llama"), skip_replacements=[name]).gaudi_plan
        assert applied(plan) == applied(whole) - {name}
        assert "named by --skip_replacements" in str(plan)
    with pytest.raises(GaudiError, match=r"names from .*fused_rms_norm"):
        tiny.arguments(skip_replacements=["rms"])


@pytest.mark.hpu
@pytest.mark.parametrize(("skipped", "attention"), [((), FUSED), (["fused_attention"], "sdpa")])
def test_the_accelerator_applies_the_same_replacements(skipped, attention):
    accelerator = GaudiAccelerator(skip_replacements=skipped)
    assert accelerator.prepare(tiny.model("llama")).config._attn_implementation == attention
    assert "fused_rms_norm" in applied(accelerator.gaudi_plan)
