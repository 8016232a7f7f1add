"""HPU graphs, against the same runs without them."""

import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model

from optimum_gaudi_ext import GaudiTrainer, GaudiWarning
from tests.support import tiny

LAZY = {"use_lazy_mode": True}
TRAINING = {**LAZY, "use_hpu_graphs_for_training": True}
INFERENCE = {**LAZY, "use_hpu_graphs_for_inference": True}


@pytest.mark.hpu
@pytest.mark.parametrize("accumulation", [1, 3])
def test_gradients_are_those_of_the_cpu(accumulation):
    flags = {**tiny.SGD, "gradient_accumulation_steps": accumulation}
    found = tiny.outcome(tiny.trainer(tiny.model("llama"), **TRAINING, **flags))
    tiny.assert_same(found, tiny.on_cpu(tiny.model("llama"), **flags), tolerance=1e-5)


@pytest.mark.hpu
def test_predictions_keep_their_own_labels_and_inputs():
    records, seen = tiny.records(12), []
    options = {"compute_metrics": lambda found: seen.append(found.inputs) or {}}
    trainer = tiny.trainer(options=options, **INFERENCE, include_for_metrics=["inputs"])
    labels = trainer.predict(records).label_ids
    assert labels.tolist() == [record["labels"].tolist() for record in records]
    assert seen[0].tolist() == [record["input_ids"].tolist() for record in records]


class TwoViews(GaudiTrainer):
    """As contrastive losses do, it runs the model twice on one shape before the backward pass."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        first = model(**inputs)
        second = model(**{name: values.flip(0) for name, values in inputs.items()})
        self.__dict__.setdefault("kept", []).append(first.loss.detach())
        return first.loss + (first.logits - second.logits).square().mean()


@pytest.mark.hpu
def test_two_forward_passes_in_a_step_and_outputs_that_the_user_keeps():
    plain = tiny.trainer(None, TwoViews, **tiny.SGD, **LAZY)
    expected = tiny.outcome(plain)
    graphed = tiny.trainer(None, TwoViews, **tiny.SGD, **TRAINING)
    tiny.assert_same(tiny.outcome(graphed), expected, tolerance=1e-5)
    tiny.assert_same(graphed.kept, plain.kept, tolerance=1e-5)


@pytest.mark.hpu
def test_a_switch_of_the_model_is_not_frozen_into_a_graph():
    def losses(**flags):
        lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        trainer = tiny.trainer(get_peft_model(tiny.model("llama"), lora), **flags)
        with_adapter = trainer.evaluate()["eval_loss"]
        with trainer.model.disable_adapter():
            return with_adapter, trainer.evaluate()["eval_loss"]

    expected = losses(**LAZY)
    assert expected[0] != expected[1]
    assert losses(**INFERENCE) == expected


@pytest.mark.simulated
def test_a_capture_leaves_dropout_and_running_statistics_as_they_would_be():
    def run(flags):
        model = tiny.model(dropout=0.2)
        model.transformer.ln_f = torch.nn.BatchNorm1d(12)
        return tiny.outcome(tiny.trainer(model, **tiny.SGD, **flags))

    tiny.assert_same(run(TRAINING), run(LAZY), tolerance=1e-5)


@pytest.mark.hpu
@pytest.mark.parametrize("asked", ["by flag", "on the model", "after the trainer was made"])
def test_recomputation_trains_without_the_graphs(asked):
    model = tiny.model("llama")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if asked == "on the model":
            model.gradient_checkpointing_enable()
        flags = {"gradient_checkpointing": asked == "by flag"}
        trainer = tiny.trainer(model, **TRAINING, **tiny.SGD, **flags)
        if asked == "after the trainer was made":
            model.gradient_checkpointing_enable()
        torch.hpu.ModuleCacher = None
        found = tiny.outcome(trainer)
    (notice,) = tiny.our_warnings(heard)
    assert "--use_hpu_graphs_for_training" in notice
    assert "--gradient_checkpointing" in notice
    tiny.assert_same(found, tiny.on_cpu(tiny.model("llama"), **tiny.SGD), tolerance=1e-5)


@pytest.mark.simulated
def test_fp8_trains_without_the_graphs():
    with pytest.warns(GaudiWarning, match="use_hpu_graphs_for_training .*fp8"):
        tiny.trainer(tiny.model("llama"), **TRAINING, fp8=True)


@pytest.mark.hpu
def test_a_shape_error_of_the_users_own_is_not_blamed_on_the_graph():
    model = tiny.model("llama")
    model.lm_head = torch.nn.Linear(5, tiny.VOCABULARY)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        tiny.trainer(model, use_lazy_mode=True, use_hpu_graphs_for_training=True).train()
    assert "Drop --use_hpu_graphs" not in str(raised.value)
