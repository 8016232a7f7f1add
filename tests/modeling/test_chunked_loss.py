"""The loss in chunks, against the stock loss on the CPU."""

import copy
import io
import logging
import pickle
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from optimum_gaudi_ext import GaudiTrainer
from optimum_gaudi_ext.modeling import chunked_loss
from tests.support import architectures, jobs, tiny

SGD = {**tiny.SGD, "gradient_accumulation_steps": 2, "max_steps": 2}
SMALL = {"num_hidden_layers": 1, "initializer_range": 0.2}


def any_size(chunks=5):
    """In few chunks, since each takes a while to run and longer to compile."""
    sizes = {"LEAST_BYTES": 0, "LEAST_TOKENS_BY_WIDTH": 0, "_LEAST_CHUNKS": chunks}
    return mock.patch.multiple(chunked_loss, **sizes)


@contextmanager
def however_small(chunks=True):
    with (
        any_size(),
        mock.patch.object(chunked_loss, "checkpoint", wraps=chunked_loss.checkpoint) as chunk,
        mock.patch.object(
            chunked_loss.Logits, "tensor", autospec=True, side_effect=chunked_loss.Logits.tensor
        ) as whole,
    ):
        yield
    assert (chunk.called, whole.called) == (chunks, False)


def with_lora(**settings):
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return get_peft_model(tiny.model("llama"), lora)


MODELS = {
    "tied": tiny.model,
    "soft-capped": lambda: architectures.build("gemma2", **SMALL, final_logit_softcapping=2.0),
    "scaled": lambda: architectures.build("cohere", **SMALL, logit_scale=0.5),
    "divided": lambda: architectures.build("granite", **SMALL, logits_scaling=3.0),
    "made contiguous": lambda: architectures.build(
        "opt", num_hidden_layers=1, activation_function="gelu"
    ),
    "with a bias": lambda: architectures.build("phi", **SMALL),
    "adapted head": lambda: with_lora(target_modules=["q_proj", "lm_head"]),
    "copied head": lambda: with_lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


@pytest.mark.hpu
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_stock_loss(name):
    model = MODELS[name]()
    trainer = tiny.trainer(copy.deepcopy(model), use_lazy_mode=True, **SGD)
    with however_small():
        found = tiny.outcome(trainer), trainer.evaluate()["eval_loss"]
    stock = tiny.stock_trainer(model, use_cpu=True, **SGD)
    tiny.assert_same(found, (tiny.outcome(stock), stock.evaluate()["eval_loss"]), tolerance=1e-4)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("task", "flags"),
    [("flattened", {}), ("llama", {"shape_buckets": 2, "gradient_checkpointing": True})],
)
def test_packed_and_filler_rows(task, flags):
    with however_small():
        found = tiny.outcome(jobs.trainer(task, **flags))
    expected = tiny.outcome(jobs.trainer(task, tiny.stock_trainer, use_cpu=True))
    tiny.assert_same(found, expected, tolerance=1e-4)


@pytest.fixture
def _one_process():
    Path("expected").write_bytes(pickle.dumps(tiny.on_cpu(tiny.model("llama"), **SGD)))


@pytest.mark.hpu(ranks=2)
@pytest.mark.usefixtures("_one_process")
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"context_parallel_size": 2, "per_device_train_batch_size": 4},
        pytest.param({"fsdp": True, "fsdp_config": {"version": 1}}, marks=pytest.mark.compat),
        pytest.param({"fsdp": True, "fsdp_config": {"version": 2}}, marks=pytest.mark.compat),
    ],
    ids=str,
)
def test_on_two_ranks(flags):
    trainer = tiny.trainer(
        tiny.model("llama"), **{"per_device_train_batch_size": 2, **flags}, **SGD
    )
    with however_small():
        found = tiny.outcome(trainer)
    tiny.assert_same(found, pickle.loads(Path("expected").read_bytes()), tolerance=1e-4)


@pytest.mark.hpu
def test_whoever_reads_the_logits_gets_a_tensor():
    seen = []

    class Reading(GaudiTrainer):
        def compute_loss(self, model, inputs, **_):
            seen.append((outputs := model(**inputs)).logits)
            return outputs.loss

    hooked, plain = tiny.trainer(), tiny.trainer()
    hooked.model.register_forward_hook(lambda *call: seen.append(call[-1].logits))
    with however_small(chunks=False):
        tiny.trainer(None, Reading).train()
        hooked.train()
        assert plain.predict(tiny.records(4)).predictions.shape == (4, 12, tiny.VOCABULARY)
    assert [type(logits) for logits in seen] == [torch.Tensor] * 8


@pytest.mark.hpu
def test_a_wrapper_of_forward_may_compute_with_the_logits():
    def penalised(model):
        def forward(input_ids, labels, stock=model.forward):
            outputs = stock(input_ids, labels=labels)
            penalty = ((1 - outputs.logits) ** 2 * (outputs.logits > 0))[:, 1:].sum()
            return {"loss": outputs.loss + penalty / len(outputs.logits) / 99}

        model.forward = forward
        return model

    with any_size():
        found = tiny.outcome(tiny.trainer(penalised(tiny.model("llama")), **tiny.SGD))
    tiny.assert_same(found, tiny.on_cpu(penalised(tiny.model("llama")), **tiny.SGD), 1e-4)


@pytest.mark.simulated
def test_in_bf16_it_is_the_stock_loss():
    flags = {"bf16": True, "max_steps": 1, **tiny.SGD}
    with however_small():
        found = tiny.outcome(tiny.trainer(tiny.model("llama"), **flags))
    stock_loss = tiny.trainer(tiny.model("llama"), **flags, skip_replacements=["chunked_loss"])
    tiny.assert_same(found, tiny.outcome(stock_loss), tolerance=2e-3)


def said(plan, name):
    return next(entry[1:] for entry in plan.replacements if entry[0] == name)


@pytest.mark.hpu
def test_the_plan_says_what_runs():
    logging.getLogger("optimum_gaudi_ext").addHandler(logging.StreamHandler(log := io.StringIO()))
    smoothing = tiny.trainer(label_smoothing_factor=0.1)
    assert said(smoothing.gaudi_plan, "chunked_loss")[0] is False

    hooked = tiny.trainer(tiny.model("llama"))
    with hooked.model.lm_head.register_forward_hook(lambda *_: None):
        hooked.train()
    assert said(hooked.gaudi_plan, "chunked_loss")[0] is False
    hooked.train()
    assert said(hooked.gaudi_plan, "chunked_loss")[0] is True
    assert said(hooked.gaudi_plan, "shared_casts")[0] is False, "nothing is cast in fp32"

    biased = tiny.trainer(tiny.model("t5", pad_token_id=0))
    assert said(biased.gaudi_plan, "fused_attention")[0] is True
    biased.train()
    why = "stands down: attention has a learned bias"
    assert said(biased.gaudi_plan, "fused_attention") == (False, why)
    assert log.getvalue().count("fused_attention is not used") == 1
