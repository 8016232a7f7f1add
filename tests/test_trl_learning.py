"""TRL's trainers learn the same however their batches are cut or packed, in any precision."""

import contextlib
import dataclasses
import math

import datasets
import peft
import pytest
import transformers

from optimum_gaudi_ext import GaudiWarning
from tests.support import oracle, tiny

pytestmark = pytest.mark.compat
FLAGS = {**tiny.FLAGS, **tiny.SGD, "bf16": False, "lr_scheduler_type": "constant"}
FLAGS |= {"train_sampling_strategy": "sequential", "gradient_checkpointing": False}
PAIRS = [{"prompt": f"{n}?", "chosen": " yes" * (1 + n % 3), "rejected": " no"} for n in range(5)]
LAZY, COMPILE = tiny.MODES["lazy"], tiny.MODES["compile"]
COMPILING = pytest.mark.long(reason="it compiles experts, a recurrence or two models")


def make(kind, model, records, options=(), **flags):
    from optimum_gaudi_ext import trl

    args = getattr(trl, f"Gaudi{kind}Config")(**{**FLAGS, **flags})
    data = records if hasattr(records, "map") else datasets.Dataset.from_list(records)
    given = {"train_dataset": data, "processing_class": tiny.padding_tokenizer(), **dict(options)}
    return getattr(trl, f"Gaudi{kind}Trainer")(model(), args=args, **given)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("recurrent", LAZY),
        ("recurrent", {"packing_strategy": "bfd_split", "label_smoothing_factor": 0.1}),
        ("recurrent", {"packing": False, "padding_free": True, "per_device_train_batch_size": 6}),
        ("window", LAZY),
        ("experts", LAZY),
        ("experts", {"label_smoothing_factor": 0.1}),
        ("experts", {"use_cpu": True}),
        pytest.param("experts", COMPILE, marks=COMPILING),
        pytest.param("recurrent", COMPILE, marks=COMPILING),
    ],
    ids=str,
)
def test_packed_records_are_learnt_as_if_alone(kind, flags):
    """All six make one step: TRL packs them into one row, and pads that."""
    records, smoothing = oracle.records(6), flags.get("label_smoothing_factor", 0)
    flags = {"packing": True, "per_device_train_batch_size": 1, "max_steps": 1, **flags}
    is_unpacked = kind == "recurrent"
    with (
        pytest.warns(GaudiWarning, match="not packed") if is_unpacked else contextlib.nullcontext()
    ):
        trainer = make("SFT", lambda: oracle.build(kind), records, max_length=64, **flags)
    assert len(trainer.train_dataset) == (6 if is_unpacked else 1)
    expected = oracle.after_steps(oracle.build(kind), [[records]], smoothing)
    oracle.assert_learnt(trainer, expected, tolerance=1e-4)


@pytest.mark.hpu
def test_a_stream_and_the_evaluation_data_are_unpacked_too():
    records = oracle.records(6)
    data = datasets.Dataset.from_list(records)
    flags = {"packing": True, "per_device_train_batch_size": 6, "per_device_eval_batch_size": 6}
    with pytest.warns(GaudiWarning, match="not packed"):
        trainer = make(
            "SFT",
            lambda: oracle.build("recurrent"),
            data.to_iterable_dataset(),
            {"eval_dataset": {"some": data}},
            max_steps=1,
            **flags,
        )
    expected = oracle.after_steps(oracle.build("recurrent"), [[records]])
    assert trainer.evaluate()["eval_some_loss"] == pytest.approx(expected["losses"].item(), 1e-5)
    oracle.assert_learnt(trainer, expected, tolerance=1e-4)


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [LAZY, {"use_cpu": True}], ids=str)
def test_sft_accumulates_a_model_that_takes_no_label_count(flags):
    def model():
        made = oracle.build("dense")
        made.accepts_loss_kwargs = False  # As the published Qwen3.5 and Gemma 4 declare.
        return made

    records = oracle.records(6)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = make("SFT", model, records, max_steps=1, **sizes, **flags)
    oracle.assert_learnt(trainer, oracle.after_steps(model(), [[records]]), tolerance=1e-4)


@pytest.fixture
def checkpoint():
    oracle.build("dense", vocabulary=257).bfloat16().save_pretrained("saved")
    tiny.padding_tokenizer().save_pretrained("saved")


def loaded():
    return transformers.AutoModelForCausalLM.from_pretrained("saved")


@pytest.mark.hpu
@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize(
    ("reference", "flags"),
    [
        ("given", {"bf16": True, **LAZY}),
        ("given", {"bf16": True, "precompute_ref_log_probs": True}),
        ("given", {}),
        ("given in fp32", {"bf16": True, "pure_bf16": True}),
        ("by name", {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}),
        ("adapter off", {"bf16": True}),
        pytest.param("given", {"bf16": True, **COMPILE}, marks=COMPILING),
    ],
    ids=str,
)
def test_dpo_starts_at_ln_2(reference, flags):
    tiny.arguments(use_lazy_mode=flags.get("use_lazy_mode"), bf16=flags.get("bf16", False))
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "norm"])
    options = {
        "given": {"ref_model": loaded()},
        "given in fp32": {"ref_model": loaded().float()},
        "adapter off": {"peft_config": adapter},
    }.get(reference, {})
    model = (lambda: "saved") if reference == "by name" else loaded
    flags = {"learning_rate": 0, "per_device_train_batch_size": 1, **flags}
    losses = tiny.outcome(make("DPO", model, PAIRS, options, **flags))["losses"]
    assert losses.tolist() == pytest.approx([math.log(2)] * 4, abs=1e-6)


@pytest.mark.hpu
@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize("kind", ["KTO", "GRPO"])
def test_other_references_give_the_policys_logits_too(kind):
    records = [{"prompt": "a?", "completion": " yes", "label": n % 2 == 0} for n in range(8)]
    flags = {"bf16": True, "learning_rate": 0, "model_init_kwargs": {"dtype": "bfloat16"}}
    options = {}
    if kind == "GRPO":
        flags |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 4}
        records = [{"prompt": record["prompt"]} for record in records]
        options["reward_funcs"] = lambda prompts, **_: list(range(len(prompts)))
    trainer = make(kind, lambda: "saved", records, options, max_steps=1, **flags)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["kl"], log.get("rewards/chosen", 0)) == (0, 0)


@pytest.mark.hpu
@pytest.mark.usefixtures("checkpoint")
def test_a_teacher_that_trl_loads_gives_the_students_logits():
    from optimum_gaudi_ext import GaudiArgumentsMixin, GaudiTrainerMixin  # isort: skip
    import trl

    config = dataclasses.dataclass(type("Ours", (GaudiArgumentsMixin, trl.DistillationConfig), {}))
    mixed = type("Mixed", (GaudiTrainerMixin, trl.DistillationTrainer), {})
    args = config(**{**tiny.FLAGS, "max_steps": 1}, bf16=True, max_completion_length=4)
    data = datasets.Dataset.from_list([{"prompt": "a?"}] * 4)
    trainer = mixed(loaded(), teacher_model=loaded(), args=args, train_dataset=data)
    assert trainer.train().training_loss == pytest.approx(0, abs=1e-6)


@pytest.mark.hpu
@pytest.mark.usefixtures("checkpoint")
def test_dpo_weighs_a_short_micro_batch_by_its_pairs():
    def learnt(size, accumulation):
        flags = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        return tiny.outcome(make("DPO", lambda: "saved", PAIRS, max_steps=1, **flags))

    tiny.assert_same(learnt(2, 3), learnt(5, 1), tolerance=1e-4)
