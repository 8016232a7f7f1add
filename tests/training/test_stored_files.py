"""What a release stored must open, whole, in every later one. Never regenerate these files."""

from pathlib import Path

import torch

from optimum_gaudi_ext import GaudiConfig, GaudiTrainingArguments

FIRST_RELEASE = Path(__file__).parents[1] / "stored" / "0.1.0"


def test_training_args_saved_in_lazy_mode():
    args = torch.load(FIRST_RELEASE / "training_args.bin", weights_only=False)
    assert type(args) is GaudiTrainingArguments
    assert (args.use_lazy_mode, args.bf16, args.warmup_ratio) == (True, True, 0.1)
    plan = args.gaudi_plan
    assert (plan.device, plan.mode, plan.fused_adam) == ("hpu", "lazy", True)
    assert args.to_dict()["adam_epsilon"] == 1e-6


def test_gaudi_config():
    expected = GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)
    assert GaudiConfig.from_pretrained(FIRST_RELEASE) == expected
