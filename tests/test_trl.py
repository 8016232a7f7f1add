"""The TRL classes, against TRL's own on the CPU."""

import dataclasses
import pickle

import datasets
import pytest
import torch
from transformers import HfArgumentParser, MixtralConfig, MixtralForCausalLM

from optimum_gaudi_ext import GaudiError
from tests.support import tiny

TEXTS = [f"{'very ' * (n % 5)}good text {n}" for n in range(12)]
PAIRS = [{"prompt": "How is it?", "chosen": f" {text}", "rejected": " bad"} for text in TEXTS]
DATA = {"SFT": [{"text": text} for text in TEXTS], "DPO": PAIRS}


@pytest.fixture(autouse=True)
def _saved_model():
    tiny.save_language_model("tiny")


def make(kind, model="tiny", ours=True, lora=False, **flags):
    from optimum_gaudi_ext import trl as gaudi_trl  # isort: skip
    import peft
    import trl

    module, prefix = (gaudi_trl, "Gaudi") if ours else (trl, "")
    args = getattr(module, f"{prefix}{kind}Config")(**{**tiny.FLAGS, **flags})
    lora_config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True) if lora else None
    data = datasets.Dataset.from_list(DATA[kind])
    trainer_class = getattr(module, f"{prefix}{kind}Trainer")
    made = trainer_class(model, args=args, train_dataset=data, peft_config=lora_config)
    return made if ours else tiny.counting_right(made)


@pytest.mark.hpu
@pytest.mark.parametrize("kind", DATA)
def test_they_train_like_trl_on_the_cpu(kind):
    flags = {**tiny.SGD, "bf16": False}
    trainer = make(kind, use_lazy_mode=True, shape_buckets=2, **flags)
    found = tiny.outcome(trainer)
    assert trainer.model.device.type == "hpu"
    assert trainer.model.config._attn_implementation == "gaudi_fused_sdpa"
    tiny.assert_same(found, tiny.outcome(make(kind, ours=False, use_cpu=True, **flags)), 1e-4)


@pytest.mark.hpu
@pytest.mark.parametrize("kind", DATA)
def test_trls_defaults_hold_and_lora_trains_with_the_fused_optimizer(kind):
    trainer = make(kind, lora=True, use_lazy_mode=True, max_steps=9)
    losses = tiny.outcome(trainer)["losses"]
    assert losses[-3:].mean() < losses[:3].mean()
    assert (trainer.gaudi_plan.mixed_precision, trainer.gaudi_plan.fused_adam) == ("bf16", True)
    assert pickle.loads(pickle.dumps(dataclasses.replace(trainer.args))).gaudi_plan.mode == "lazy"


@pytest.mark.hpu
@pytest.mark.parametrize("precompute", [False, True])
def test_dpo_prepares_the_reference_model_of_a_mixture_of_experts(precompute):
    tiny.arguments(use_lazy_mode=True)  # Before anything else loads the SDK.
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=257, eos_token_id=0, num_local_experts=4, **sizes, **heads)
    MixtralForCausalLM(config).save_pretrained("experts")
    tiny.byte_tokenizer().save_pretrained("experts")
    flags = {**tiny.SGD, "bf16": False, "max_steps": 2, "precompute_ref_log_probs": precompute}
    found = tiny.outcome(make("DPO", "experts", use_lazy_mode=True, **flags))
    expected = tiny.outcome(make("DPO", "experts", ours=False, use_cpu=True, **flags))
    tiny.assert_same(found, expected, 1e-4)


@pytest.mark.hpu
def test_the_mixin_alone_brings_another_of_its_trainers_with_a_model_by_name():
    from optimum_gaudi_ext import GaudiArgumentsMixin, GaudiTrainerMixin  # isort: skip
    import trl

    ours = dataclasses.dataclass(type("Ours", (GaudiArgumentsMixin, trl.RewardConfig), {}))
    mixed = type("Mixed", (GaudiTrainerMixin, trl.RewardTrainer), {})
    flags, data = {**tiny.FLAGS, **tiny.SGD, "bf16": False}, datasets.Dataset.from_list(PAIRS)
    trainer = mixed("tiny", ours(**flags), train_dataset=data)
    assert trainer.model.device.type == "hpu"
    head = trainer.model.score.weight.detach().cpu()  # It is drawn anew for each model.
    found = tiny.outcome(trainer)
    stock = trl.RewardTrainer("tiny", trl.RewardConfig(**flags, use_cpu=True), train_dataset=data)
    stock.model.score.weight.data = head
    tiny.assert_same(found, tiny.outcome(stock), 1e-4)


def test_the_configs_keep_trls_defaults_and_the_trainers_need_them():
    from optimum_gaudi_ext.trl import GaudiSFTConfig, GaudiSFTTrainer

    args = GaudiSFTConfig("out", use_cpu=True)
    assert (args.learning_rate, args.logging_steps, args.bf16) == (2e-5, 10, True)
    with pytest.raises(GaudiError, match="needs GaudiSFTConfig"):
        GaudiSFTTrainer(torch.nn.Linear(1, 1), tiny.arguments())


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(("form", "value"), [("", True), ("--bf16", True), ("--bf16 no", False)])
def test_the_configs_parse_from_a_command_line(kind, form, value):
    from optimum_gaudi_ext import trl

    flags = [*form.split(), "--use_cpu", "--model_init_kwargs", '{"dtype": "float32"}']
    parser = HfArgumentParser(getattr(trl, f"Gaudi{kind}Config"))
    (args,) = parser.parse_args_into_dataclasses(flags)
    assert (args.bf16, args.model_init_kwargs) == (value, {"dtype": "float32"})


@pytest.mark.long(reason="it downloads and trains DistilGPT2")
@pytest.mark.hpu
@pytest.mark.parametrize(("kind", "lora"), [("SFT", False), ("SFT", True), ("DPO", False)])
def test_distilgpt2_learns(kind, lora):
    flags = {"use_lazy_mode": True, "max_steps": 9, "learning_rate": 3e-3 if lora else 5e-5}
    losses = tiny.outcome(make(kind, "distilbert/distilgpt2", lora=lora, **flags))["losses"]
    assert losses[-3:].mean() < 0.9 * losses[:3].mean()
