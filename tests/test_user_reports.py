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
from tests.support.processes import ROOT

CASES = {
    "version pins": ["requirements_are_lower_bounds_and_leave_torch_alone"],
    "import without the SDK": ["importing_the_package_changes_nothing"],
    "one script, several kinds of machine": [
        "with_no_gaudi_flag_it_equals_stock_bit_for_bit",
        "another_accelerator_stays_as_stock_picks_it",
    ],
    "the card is not recognised": [
        "an_old_command_trains_on_the_cpu_with_one_warning",
        "an_sdk_with_no_card",
    ],
    "import order": [
        "torch_alone_may_come_first_in_lazy_mode",
        "transformers_first_in_lazy_mode_is_one_error_and_each_of_its_fixes_works",
    ],
    "the lazy flag does not choose the mode": [
        "the_flags_alone_pick_the_mode",
        "the_variable_beats_the_flag_and_an_early_probe_does_no_harm",
    ],
    "compile with lazy mode": ["compile_refuses_lazy_mode_before_and_after_the_load"],
    "lazy graphs need step boundaries": [
        "lazy_mode_cuts_the_graph_after_backward_update_and_each_evaluation_batch"
    ],
    "mixed precision and operator lists": [
        "the_old_keys_keep_an_operator_in_fp32",
        "the_configs_lists_take_effect",
    ],
    "resume": [
        "on_two_cards_after_a_kill",
        "a_lazy_checkpoint_resumes_exactly_and_opens_with_no_sdk",
    ],
    "a short last batch recompiles": [
        "a_short_last_batch_is_named_once",
        "a_short_last_batch_can_have_the_shape_of_the_others",
    ],
    "CPU fallback inside an HPU graph": [
        "a_failed_capture_names_the_flag_and_keeps_the_error",
        "a_speed_flag_that_cannot_work_warns_once_or_is_refused_if_strict",
    ],
    "saving under DeepSpeed": [
        "deepspeed_alone_handles_precision_and_clipping_and_says_so",
        "zero_trains_saves_resumes_and_loads",
    ],
    "no Gaudi config given": ["a_model_from_from_pretrained_trains"],
    "wrong backend on several cards": [
        "two_cards_equal_one_process",
        "timeout_backend_and_the_deepspeed_variable_reach_the_state_and_only_it",
    ],
    "fused clipping on sharded weights": ["fused_kernels", "on_hccl"],
    "bringing a TRL job along": [
        "they_train_like_trl_on_the_cpu",
        "another_librarys_trainer_and_arguments_combine_with_ours",
    ],
}


def test_the_tests_of_every_case_exist():
    sources = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    names = [name for tests in CASES.values() for name in tests]
    assert [name for name in names if f"\ndef test_{name}(" not in sources] == []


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
    trainer = tiny.trainer(options={"train_dataset": tiny.rows(10)}, max_steps=6, gaudi_strict=True)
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
    data = {"train_dataset": tiny.rows(10), "eval_dataset": tiny.rows(10)}
    trainer = tiny.trainer(options=data, use_lazy_mode=True, **flags)
    shapes = [batch["input_ids"].shape for batch in trainer.get_train_dataloader()]
    assert shapes == [shapes[0]] * batches
    if "shape_buckets" in flags:  # The rows that fill it must not be evaluated.
        assert len(trainer.predict(tiny.rows(10)).predictions) == 10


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
    options = {"train_dataset": tiny.rows(), "offset": 1}
    args = CombinedArguments(**flags, use_lazy_mode=True)
    found = tiny.outcome(CombinedTrainer(tiny.model(), args, **options))
    assert read_counts().graph_cuts > 2 * flags["max_steps"]
    theirs = TheirTrainer(tiny.model(), TheirArguments(**flags, use_cpu=True), **options)
    tiny.assert_same(found, tiny.outcome(theirs), tolerance=1e-5)
