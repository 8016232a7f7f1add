"""The trainer off the HPU, where the stock Trainer is the oracle."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments, default_data_collator

from optimum_gaudi_ext import GaudiConfig, GaudiError, GaudiTrainer, GaudiWarning
from tests.support import tiny
from tests.support.cases import config_file


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "flags", [{}, {"gradient_accumulation_steps": 3}, {"use_cpu": True, "bf16": True}]
)
def test_with_no_gaudi_flag_it_equals_stock_bit_for_bit(kind, flags):
    expected = tiny.outcome(tiny.stock_trainer(tiny.model(kind, dropout=0.1), **flags))
    tiny.assert_same(tiny.outcome(tiny.trainer(tiny.model(kind, dropout=0.1), **flags)), expected)


def test_a_generation_config_that_transformers_would_not_write_is_saved():
    model = tiny.model()
    model.generation_config.temperature = 0.6  # With no `do_sample`.
    tiny.trainer(model, save_strategy="steps", max_steps=1).train()
    assert '"temperature": 0.6' in Path("out/checkpoint-1/generation_config.json").read_text()


def test_an_old_command_trains_on_the_cpu_with_one_warning():
    name = config_file(use_fused_adam=True, use_torch_autocast=True)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        found = tiny.outcome(
            tiny.trainer(use_habana=True, use_lazy_mode=True, gaudi_config_name=name)
        )
    assert len(tiny.our_warnings(heard)) == 1
    expected = tiny.outcome(tiny.stock_trainer(optim="adamw_torch", adam_epsilon=1e-6))
    tiny.assert_same(found, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda model, config, args: GaudiTrainer(model, config, args, default_data_collator),
        lambda model, config, args: GaudiTrainer(model, config, args=args),
        lambda model, config, args: GaudiTrainer(model, args, gaudi_config=config),
        lambda model, config, args: GaudiTrainer(model, None, args, gaudi_config=config),
    ],
)
def test_the_config_may_come_second_or_by_keyword(make):
    model, config, args = tiny.model(), GaudiConfig(), tiny.arguments()
    trainer = make(model, config, args)
    assert (trainer.model, trainer.gaudi_config) == (model, config)
    assert trainer.args is args
    assert trainer.data_collator is default_data_collator


def test_it_makes_its_own_arguments_and_refuses_the_wrong_kinds():
    assert GaudiTrainer(tiny.model()).args.gaudi_plan.device == "cpu"
    with pytest.raises(GaudiError, match="needs GaudiTrainingArguments"):
        GaudiTrainer(tiny.model(), TrainingArguments("out"))
    with pytest.raises(GaudiError, match=r"not a builtins\.dict"):
        GaudiTrainer(tiny.model(), {"use_fused_adam": True}, tiny.arguments())
    changed = GaudiConfig()
    changed.autocast_fp32_ops = "softmax"
    with pytest.raises(GaudiError, match="must be a list"):
        GaudiTrainer(tiny.model(), changed, tiny.arguments())


def test_the_config_is_saved_beside_the_model_and_in_checkpoints():
    config = GaudiConfig(use_fused_clip_norm=True)
    with pytest.warns(GaudiWarning, match="use_fused_clip_norm"):
        trainer = tiny.trainer(options={"gaudi_config": config}, save_strategy="steps")
    trainer.train()
    trainer.save_model()
    for folder in ("out", "out/checkpoint-4"):
        assert GaudiConfig.from_pretrained(folder) == config


def test_a_hub_config_that_was_not_downloaded_is_not_saved_as_the_defaults():
    with pytest.warns(GaudiWarning, match="Habana/gpt2"):
        tiny.trainer(gaudi_config_name="Habana/gpt2").save_model()
    assert Path("out/model.safetensors").exists()
    assert not Path("out/gaudi_config.json").exists()


@pytest.mark.parametrize(
    "flags",
    [
        {"use_hpu_graphs_for_inference": True},
        {"flash_attention_fp8": True},
        {"ignore_eos": True},
        {"attn_implementation": "gaudi_fused_sdpa"},
        {"distribution_strategy": "fast_ddp"},
        {"profiling_record_shapes": False},
    ],
)
def test_a_speed_flag_that_cannot_work_warns_once_or_is_refused_if_strict(flags):
    with pytest.warns(GaudiWarning, match=f"--{next(iter(flags))}") as heard:
        tiny.trainer(**flags).train()
    assert len(tiny.our_warnings(heard)) == 1
    with pytest.raises(GaudiError, match="gaudi_strict"):
        tiny.trainer(**flags, gaudi_strict=True)


def test_a_speed_flag_set_after_the_trainer_was_made_is_named():
    trainer = tiny.trainer()
    trainer.args.profiling_steps = 1
    with pytest.warns(GaudiWarning, match="before --profiling_steps changed"):
        trainer.train()


def test_the_tokenizer_may_come_under_its_old_name():
    tokenizer = tiny.byte_tokenizer()
    assert tiny.trainer(options={"tokenizer": tokenizer}).processing_class is tokenizer


def test_attn_implementation_reaches_the_model_or_says_why_not():
    assert tiny.trainer(attn_implementation="eager").model.config._attn_implementation == "eager"
    with pytest.warns(GaudiWarning, match="Linear can't change its attention"):
        tiny.trainer(torch.nn.Linear(1, 1), attn_implementation="eager")


def test_logging_dir_gets_the_events_even_after_other_arguments_were_built():
    args = tiny.arguments(logging_dir="my_logs", report_to="tensorboard")
    tiny.arguments()
    GaudiTrainer(tiny.model(), args, train_dataset=tiny.records()).train()
    assert list(Path("my_logs").glob("events.out.tfevents*"))


def test_a_deepspeed_trainer_does_not_hand_its_engine_to_later_arguments():
    tiny.trainer(deepspeed={"zero_optimization": {"stage": 1}})
    assert tiny.arguments().deepspeed_plugin is None
    assert "ACCELERATE_USE_DEEPSPEED" not in os.environ
