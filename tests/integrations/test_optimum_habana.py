"""Our arguments in the real optimum-habana's trainer. The oracle is that trainer on its own.

`make test-compat` runs these in `.venv-peer`. Importing it takes seconds, so each test does much.
"""

import dataclasses
import os
import pickle
import sys
import warnings
from unittest import mock

import pytest
import torch

from optimum_gaudi_ext import (
    GaudiConfig,
    GaudiError,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
    GaudiWarning,
)
from optimum_gaudi_ext.integrations.optimum_habana import is_available
from tests.support import peer, tiny
from tests.support.cases import config_file
from tests.support.processes import gaudi_ext, script

pytestmark = pytest.mark.skipif(not is_available(), reason="runs in optimum-habana's environment")

FUSED = {"use_fused_adam": True, "use_fused_clip_norm": True}
FLASH = {"attn_implementation": "gaudi_fused_sdpa", "flash_attention_recompute": True}


def run(arguments_class, kind, config, **flags):
    """Transformers 4 leaves variables behind, which must not reach the other side's run."""
    from optimum import habana

    with mock.patch.dict(os.environ):
        args = arguments_class(**{**tiny.FLAGS, **flags})
        # Its T5 fails to generate with a cache here, on its own arguments too.
        model = tiny.model(kind, attn_implementation=args.attn_implementation, use_cache=False)
        trainer_class = habana.GaudiSeq2SeqTrainer if kind == "t5" else habana.GaudiTrainer
        data = {"train_dataset": tiny.records(), "eval_dataset": tiny.records(8)}
        trainer = trainer_class(model, config, args, **data)
        found = {
            **tiny.outcome(trainer),
            "predictions": trainer.predict(tiny.records(8)).predictions,
        }
        assert model.device.type == "hpu"
        return found


def assert_like_its_own(kind="llama", lazy=True, **flags):
    from optimum import habana

    name = "GaudiSeq2SeqTrainingArguments" if kind == "t5" else "GaudiTrainingArguments"
    ours = GaudiSeq2SeqTrainingArguments if kind == "t5" else GaudiTrainingArguments
    named = "gaudi_config_name" in flags
    # Ours get neither --use_habana nor --use_lazy_mode: the loaded SDK decides.
    found = run(ours, kind, None if named else GaudiConfig(**FUSED), **flags)
    flags |= {"use_habana": True, "use_lazy_mode": lazy}
    config = None if named else habana.GaudiConfig(**FUSED)
    tiny.assert_same(found, run(getattr(habana, name), kind, config, **flags))


@pytest.mark.hpu
def test_in_lazy_mode_its_models_and_trainers_give_the_same_bits():
    peer.stand_in_for_torchvision()
    assert type(tiny.model()).__name__ == "GPT2LMHeadModel"
    assert "optimum.habana" not in sys.modules
    args = GaudiTrainingArguments("out", use_lazy_mode=True)
    assert type(tiny.model("llama")).__name__ == "GaudiLlamaForCausalLM"

    assert_like_its_own(bf16=True, gradient_accumulation_steps=2)
    assert_like_its_own("gpt2", gaudi_config_name=config_file(**FUSED), pipelining_fwd_bwd=True)
    assert_like_its_own("t5", predict_with_generate=True, generation_max_length=6, ignore_eos=True)

    from optimum import habana

    theirs = {field.name for field in dataclasses.fields(habana.GaudiSeq2SeqTrainingArguments)}
    assert theirs <= {field.name for field in dataclasses.fields(GaudiSeq2SeqTrainingArguments)}
    copied = dataclasses.replace(pickle.loads(pickle.dumps(args)), use_lazy_mode=None, use_cpu=True)
    assert (copied.use_habana, copied.attn_implementation) == (None, None)

    assert GaudiTrainingArguments("out", use_hpu_graphs=True).use_hpu_graphs_for_inference
    with pytest.raises(GaudiError, match="no fp16"):
        GaudiTrainingArguments("out", fp16=True)
    late = GaudiConfig(use_torch_autocast=True, autocast_fp32_ops=["softmax"])
    with pytest.raises(GaudiError, match="too late"):
        habana.GaudiTrainer(tiny.model(), late, GaudiTrainingArguments("out"))


def settings(arguments_class, **flags):
    """What arguments leave for its accelerator and its attention to find."""
    with mock.patch.dict(os.environ):
        args = arguments_class("out", use_habana=True, use_lazy_mode=False, **flags)
        found = {k: v for k, v in os.environ.items() if k.startswith(("ACCELERATE_", "FLASH_"))}
        return found, args.accelerator_config.to_dict()


@pytest.mark.hpu
def test_in_eager_mode_too_and_no_flag_is_lost_in_silence():
    peer.stand_in_for_torchvision()
    lists = {"autocast_bf16_ops": ["linear"], "autocast_fp32_ops": ["mul"]}
    name = config_file(use_torch_autocast=True, **FUSED, **lists)
    args = tiny.arguments(gaudi_config_name=name)

    from optimum import habana

    model, dtypes = tiny.model("llama"), set()
    model.lm_head.register_forward_hook(
        lambda _, given, result: dtypes.add((result.dtype, (given[0] @ given[0].mT).dtype))
    )
    habana.GaudiTrainer(model, args=args, train_dataset=tiny.records()).train()
    assert dtypes == {(torch.bfloat16, torch.float32)}, "only linear is listed"
    assert_like_its_own(lazy=False)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The autocast lists of an earlier")
        for flags in (
            {**FLASH, "flash_attention_fast_softmax": True, "fp8": True},
            {"torch_compile": True, "compile_dynamic": False, "dataloader_drop_last": True},
        ):
            expected = settings(habana.GaudiTrainingArguments, **flags)
            assert settings(GaudiTrainingArguments, **flags) == expected

    lost = {"shape_buckets": 2, "use_hpu_graphs_for_training": True, "optim": "sgd"}
    with pytest.warns(GaudiWarning) as heard:
        args = tiny.arguments(gaudi_config_name=name, flash_attention_recompute=True, **lost)
    (notice,) = tiny.our_warnings(heard)
    assert all(f"--{flag}" in notice for flag in (*lost, "flash_attention_recompute"))
    assert not args.use_hpu_graphs_for_training


@pytest.mark.hpu(ranks=2, env={"PT_HPU_LAZY_MODE": "1"})
def test_two_cards_get_its_groups_and_its_deepspeed_config():
    peer.stand_in_for_torchvision()
    tiny.arguments(context_parallel_size=2)

    from optimum import habana
    from optimum.habana.distributed import parallel_state

    assert parallel_state.get_sequence_parallel_world_size() == 2
    assert_like_its_own(context_parallel_size=2)

    def deepspeed_config(arguments_class, **settings):
        config = {"zero_optimization": {"stage": 2}, "train_batch_size": "auto", **settings}
        flags = {"use_habana": True, "context_parallel_size": 2, "deepspeed": config}
        with mock.patch.dict(os.environ):
            found = arguments_class("out", **flags).deepspeed_plugin.hf_ds_config
        return type(found), found.dtype(), found.config, found.mismatches

    for precision in ({}, {"bf16": {"enabled": True}}):
        expected = deepspeed_config(habana.GaudiTrainingArguments, **precision)
        assert deepspeed_config(GaudiTrainingArguments, **precision) == expected


@pytest.mark.hpu
def test_it_is_not_imported_for_the_cpu_and_a_broken_install_is_named():
    GaudiTrainingArguments("out", use_cpu=True)
    assert "optimum.habana" not in sys.modules
    sys.modules["optimum.configuration_utils"] = None
    with pytest.warns(GaudiWarning, match="optimum-habana is installed but failed to import"):
        assert GaudiTrainingArguments("out").device.type == "hpu"


@pytest.mark.long(reason="a new interpreter imports all of optimum-habana")
def test_a_script_that_imports_its_trainer_first_gets_the_mode_from_the_command_line():
    code = """
        from tests.support import peer, tiny
        peer.stand_in_for_torchvision()
        from optimum.habana import GaudiConfig, GaudiTrainer
        from transformers import HfArgumentParser
        from optimum_gaudi_ext import GaudiTrainingArguments
        from optimum_gaudi_ext.utils import adapt_transformers_to_gaudi

        adapt_transformers_to_gaudi()
        model = tiny.model()
        (args,) = HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses()
        GaudiTrainer(model, GaudiConfig(), args, train_dataset=tiny.records()).train()
        print(type(model).__name__, model.device, args.gaudi_plan.mode)
    """
    result = gaudi_ext("run", script(code), "--use_lazy_mode", "--gaudi_strict", simulated=True)
    assert result.stdout.endswith("GaudiGPT2LMHeadModel hpu:0 lazy\n")
