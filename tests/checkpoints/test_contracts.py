"""The private upstream names that checkpoints lean on, on the oldest and newest Transformers 5."""

import os

import pytest
import torch
from transformers import Trainer

from optimum_gaudi_ext.checkpoints import own_code
from tests.support import runs, tiny

HOOKS = (
    *("_load_from_checkpoint", "_issue_warnings_after_load", "_init_training_state"),
    *("_load_optimizer_and_scheduler", "_load_rng_state", "_maybe_log_save_evaluate"),
    *("_evaluate", "_save_checkpoint", "_get_output_dir"),
    *("_push_from_checkpoint", "_finalize_training", "_load_best_model"),
)


def test_the_stock_loop_passes_through_each_hook_in_order():
    seen = []

    def spy(name):
        def method(self, *positional, **keywords):
            seen.append(name)
            if name != "_push_from_checkpoint":
                return getattr(Trainer, name)(self, *positional, **keywords)
            return None

        return method

    flags = {**runs.EVERY_STEP, "eval_strategy": "steps", "load_best_model_at_end": True}
    tiny.stock_trainer(max_steps=1, **flags).train()
    probe = type("Probe", (Trainer,), {name: spy(name) for name in HOOKS})
    trainer = tiny.stock_trainer(trainer_class=probe, max_steps=2, **flags)
    trainer.args.push_to_hub = True
    trainer.train(resume_from_checkpoint=True)
    assert tuple(dict.fromkeys(seen)) == HOOKS, "upstream moved a hook: a guarantee is bypassed"
    assert seen.count("_maybe_log_save_evaluate") == 2, "after the step, and after the epoch"


def test_the_loop_starts_where_it_is_told_and_saves_where_it_is_told():
    class Probe(Trainer):
        def _init_training_state(self, *positional, **keywords):
            assert super()._init_training_state(*positional, **keywords) == (0, 0)
            return 1, 0

        def _get_output_dir(self, trial):
            return "elsewhere"

    trainer = tiny.stock_trainer(
        trainer_class=Probe, max_steps=-1, num_train_epochs=2, save_strategy="epoch"
    )
    assert trainer.train().global_step == 8
    assert (os.listdir("elsewhere"), os.listdir("out")) == (["checkpoint-8"], [])


def test_a_step_asks_for_its_norm_and_rate_before_its_end_and_an_epoch_gets_keywords():
    seen = []

    class Probe(Trainer):
        def _get_grad_norm(self, model, grad_norm=None):
            seen.append("norm")
            return super()._get_grad_norm(model, grad_norm)

        def _get_learning_rate(self):
            seen.append(super()._get_learning_rate())
            return seen[-1]

        def _run_epoch(self, *, model, trial, epoch, ignore_keys_for_eval, start_time, **rest):
            named = {"ignore_keys_for_eval": ignore_keys_for_eval, "start_time": start_time}
            super()._run_epoch(model=model, trial=trial, epoch=epoch, **named, **rest)

    options = {"callbacks": [runs.At(1, lambda **_: seen.append("end"), "on_step_end")]}
    tiny.stock_trainer(trainer_class=Probe, options=options, max_steps=1).train()
    assert seen == ["norm", tiny.FLAGS["learning_rate"], "end"]


def test_the_methods_that_a_subclass_may_override_within_a_save_are_there():
    assert vars(Trainer).keys() >= own_code._WITHIN_A_SAVE


def test_the_sums_of_the_loss():
    trainer = tiny.stock_trainer(max_steps=3, logging_steps=2)
    mean = trainer.train().training_loss
    logged = trainer.state.log_history[0]["loss"]
    assert trainer._globalstep_last_logged == 2
    assert trainer._total_loss_scalar == pytest.approx(3 * mean)
    assert trainer._tr_loss.item() == pytest.approx(3 * mean - 2 * logged)


def test_persistent_workers_live_in_the_loaders_iterator():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert loader._iterator is None
    assert iter(loader) is loader._iterator
    loader._iterator = None
