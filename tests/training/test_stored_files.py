"""What a release stored must open, whole, in every later one. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from optimum_gaudi_ext import GaudiConfig, GaudiTrainingArguments
from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import losses
from tests.support import tiny

FIRST_RELEASE = Path(__file__).parents[1] / "stored" / "0.1.0"
SECOND_RELEASE = FIRST_RELEASE.with_name("0.2.0")
SECOND_JOB = (
    "train --model tiny --data data.jsonl --learning_rate 0.1 --optim sgd --max_steps 10 "
    "--save_steps 4 --per_device_train_batch_size 2 --report_to none --sample_length 0"
)


def test_training_args_saved_in_lazy_mode():
    args = torch.load(FIRST_RELEASE / "training_args.bin", weights_only=False)
    assert type(args) is GaudiTrainingArguments
    assert (args.use_lazy_mode, args.bf16, args.warmup_ratio) == (True, True, 0.1)
    plan = args.gaudi_plan
    assert (plan.device, plan.mode, plan.fused_adam) == ("hpu", "lazy", True)
    assert args.to_dict()["adam_epsilon"] == 1e-6


def test_training_args_saved_in_compile_mode():
    args = torch.load(SECOND_RELEASE / "training_args.bin", weights_only=False)
    assert type(args) is GaudiTrainingArguments
    assert (args.bf16, args.shape_buckets, args.skip_replacements) == (True, 2, ["fused_rotary"])
    assert (args.gaudi_plan.device, args.gaudi_plan.mode) == ("hpu", "compile")
    assert args.to_dict()["label_smoothing_factor"] == 0.1


@pytest.mark.parametrize(
    ("release", "key"),
    [(FIRST_RELEASE, "use_fused_clip_norm"), (SECOND_RELEASE, "use_torch_autocast")],
    ids=["0.1.0", "0.2.0"],
)
def test_gaudi_config(release, key):
    assert GaudiConfig.from_pretrained(release) == GaudiConfig(use_fused_adam=True, **{key: True})


@pytest.mark.parametrize(
    ("run", "flags"), [("full", ""), ("lora", "--lora_rank 2 --lora_alpha 32 --merge")]
)
def test_an_unfinished_run_of_the_second_release_ends_as_it_would_have(run, flags, capsys):
    shutil.copytree(SECOND_RELEASE / "train", ".", dirs_exist_ok=True)
    tiny.save_language_model("tiny")
    assert main(f"{SECOND_JOB} {flags} --output_dir outputs/{run}".split()) == 0
    output = capsys.readouterr().out
    assert "Resuming after step 4" in output
    unbroken = json.loads(Path("unbroken.json").read_text())["held_out_loss_after"][run]
    assert losses(output)[-1] == pytest.approx(unbroken, abs=2e-4)
