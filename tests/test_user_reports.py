"""What went wrong for Gaudi users in the past. Each case has tests, here or beside its feature."""

from dataclasses import dataclass
from unittest import TestCase

import pytest
import torch
from transformers import Trainer, TrainingArguments

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments, GaudiWarning
from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny
from tests.support.cases import config_file


@pytest.mark.hpu
def test_the_old_keys_keep_an_operator_in_fp32():
    name = config_file(use_habana_mixed_precision=True, hmp_fp32_ops=["mul"])
    with pytest.warns(GaudiWarning, match="hmp_fp32_ops is read as autocast_fp32_ops"):
        trainer = tiny.trainer(gaudi_config_name=name)
    x = torch.ones(2, 2, device="hpu")
    with trainer.accelerator.autocast():
        assert ((x @ x).dtype, (x * x).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.hpu
def test_a_short_last_batch_is_named_once():
    trainer = tiny.trainer(
        options={"train_dataset": tiny.records(10)}, max_steps=6, gaudi_strict=True
    )
    with TestCase().assertLogs("optimum_gaudi_ext") as logs:
        trainer.train()
    (line,) = logs.output
    assert "2 rows, not 4" in line
    assert "--dataloader_drop_last" in line


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("flags", "batches"), [({"shape_buckets": 1}, 3), ({"dataloader_drop_last": True}, 2)]
)
def test_a_short_last_batch_can_have_the_shape_of_the_others(flags, batches):
    data = {"train_dataset": tiny.records(10), "eval_dataset": tiny.records(10)}
    trainer = tiny.trainer(options=data, use_lazy_mode=True, **flags)
    shapes = [batch["input_ids"].shape for batch in trainer.get_train_dataloader()]
    assert shapes == [shapes[0]] * batches
    if "shape_buckets" in flags:  # The rows that fill it must not be evaluated.
        assert len(trainer.predict(tiny.records(10)).predictions) == 10


@pytest.mark.hpu
def test_deepspeed_alone_handles_precision_and_clipping_and_says_so():
    name = config_file(use_fused_adam=True, use_fused_clip_norm=True, use_torch_autocast=True)
    with pytest.warns(GaudiWarning, match=r"use_fused_clip_norm \(Deep.*use_torch_autocast \(Deep"):
        args = tiny.arguments(gaudi_config_name=name, deepspeed={"zero_optimization": {"stage": 2}})
    assert (args.gaudi_plan.mixed_precision, args.gaudi_plan.fused_clip_norm) == ("no", False)


@dataclass
class TheirArguments(TrainingArguments):
    loss_scale: float = 1.0


class TheirTrainer(Trainer):
    def __init__(self, *positional, offset, **keywords):
        super().__init__(*positional, **keywords)
        self.offset = offset

    def compute_loss(self, *positional, **keywords):
        return super().compute_loss(*positional, **keywords) * self.args.loss_scale + self.offset


class CombinedTrainer(TheirTrainer, GaudiTrainer):
    pass


@dataclass(repr=False)
class CombinedArguments(GaudiTrainingArguments, TheirArguments):
    pass


@pytest.mark.simulated
def test_another_librarys_trainer_and_arguments_combine_with_ours():
    flags = {**tiny.FLAGS, **tiny.SGD, "loss_scale": 0.5}
    options = {"train_dataset": tiny.records(), "offset": 1}
    args = CombinedArguments(**flags, use_lazy_mode=True)
    found = tiny.outcome(CombinedTrainer(tiny.model(), args, **options))
    assert read_counts().graph_cuts > 2 * flags["max_steps"]
    theirs = TheirTrainer(tiny.model(), TheirArguments(**flags, use_cpu=True), **options)
    tiny.assert_same(found, tiny.outcome(tiny.counting_right(theirs)), tolerance=1e-5)
