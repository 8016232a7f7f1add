"""SIGTERM, NaN and infinity."""

import functools
import math
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from optimum_gaudi_ext import GaudiError, GaudiWarning
from tests.support import runs, tiny

FLAGS = {"max_steps": 6, "logging_steps": 2, "save_strategy": "steps", "save_steps": 100}


def trainer(*callbacks, **flags):
    flags = {**FLAGS, **flags}
    tiny.arguments(**flags)
    return tiny.trainer(runs.model(), options={"callbacks": list(callbacks)}, **flags)


@functools.cache
def unbroken(**flags):
    return runs.ending(trainer(output_dir="whole", **flags))


def terminate(**_):
    os.kill(os.getpid(), signal.SIGTERM)


def check_termination(signalling, saved_step, **flags):
    expected = unbroken(**flags)
    with pytest.raises(SystemExit) as stop:
        trainer(*signalling, **flags).train()
    assert (stop.value.code, runs.steps_in()) == (143, [saved_step])
    runs.assert_same_ending(runs.ending(trainer(**flags), resume_from_checkpoint=True), expected)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("step", "event", "flags"),
    [
        (3, "on_substep_end", {"gradient_accumulation_steps": 2, "use_lazy_mode": True}),
        (3, "on_pre_optimizer_step", {"enable_jit_checkpoint": True}),
        (3, "on_prediction_step", {"eval_strategy": "steps", "eval_steps": 2}),
        (6, "on_step_begin", {}),
    ],
)
def test_sigterm_saves_at_the_next_boundary(step, event, flags):
    check_termination([runs.At(step, terminate, event)], step - ("eval_steps" in flags), **flags)


@pytest.mark.hpu(ranks=2)
def test_sigterm_to_one_rank_stops_both():
    check_termination([runs.At(3, terminate)] if os.environ["RANK"] == "1" else [], 3)


@pytest.mark.without_sdk
@pytest.mark.parametrize("persistent", [False, True])
def test_sigterm_to_the_whole_group_with_its_workers(persistent):
    os.setpgid(0, 0)
    flags = {"dataloader_num_workers": 2, "dataloader_persistent_workers": persistent}
    signalling = runs.At(3, lambda **_: os.killpg(os.getpid(), signal.SIGTERM))
    check_termination([signalling], 3, **flags, eval_strategy="steps", eval_steps=1, use_cpu=True)


@pytest.mark.without_sdk
def test_the_users_handler_runs_after_the_save_and_stays():
    def own(*_):
        sys.exit(runs.steps_in()[0])

    signal.signal(signal.SIGTERM, own)
    with pytest.raises(SystemExit, match="2"):
        trainer(runs.At(2, terminate), use_cpu=True).train()
    assert signal.getsignal(signal.SIGTERM) is own


def spoil_gradient(step, value=math.nan):
    """The loss stays finite."""

    def hook(model, **_):
        weight = model.get_input_embeddings().weight

        def once(gradient):
            handle.remove()
            return gradient.index_fill(0, torch.tensor([0]).to(gradient.device), value)

        handle = weight.register_hook(once)

    return runs.At(step, hook)


def spoil_loss(step):
    """The gradient stays finite."""

    def hook(model, **_):
        def once(module, inputs, output):
            handle.remove()
            output["loss"] = output["loss"] + math.nan

        handle = model.register_forward_hook(once)

    return runs.At(step, hook)


def spoil_update(step):
    def overflow(model, **_):
        model.transformer.wpe.weight.data[-1] = math.inf

    return runs.At(step, overflow, "on_optimizer_step")


SPOILERS = {
    "loss": (spoil_loss(3), "the loss is nan in steps 3 to 4"),
    "gradient": (spoil_gradient(4), "gradient is NaN or infinite, first at step 4"),
    "infinity": (spoil_gradient(3, math.inf), "gradient is NaN or infinite, first at step 3"),
    "update": (spoil_update(4), "weights are NaN or infinite after"),
}


def check_stop(spoiler, only_on_rank=None, **flags):
    flags = {"save_steps": 2, "save_total_limit": 1, **flags}
    expected = unbroken(**flags)
    callback, said = SPOILERS[spoiler]
    spoiled = trainer(*[callback] * (os.getenv("RANK") == only_on_rank), **flags)
    with pytest.raises(GaudiError, match=f"{said}.*last good checkpoint is out/checkpoint-2"):
        spoiled.train()
    assert runs.steps_in() == [2]
    runs.assert_same_ending(runs.ending(trainer(**flags), resume_from_checkpoint=True), expected)
    return spoiled


@pytest.mark.parametrize("logging_steps", [2, 50])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_run_that_is_not_finite_stops_before_it_saves(spoiler, logging_steps):
    spoiled = check_stop(spoiler, logging_steps=logging_steps, gradient_accumulation_steps=2)
    if (spoiler, logging_steps) == ("loss", 2):
        assert math.isnan(spoiled.state.log_history[-1]["loss"])


@pytest.mark.hpu
@pytest.mark.parametrize("spoiler", ["loss", "infinity"])
def test_and_in_lazy_mode(spoiler):
    check_stop(spoiler, use_lazy_mode=True)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("spoiler", ["loss", "gradient"])
def test_and_on_every_rank_if_on_one(spoiler):
    check_stop(spoiler, only_on_rank="1", logging_steps=50)


def test_and_at_the_end_of_a_run_that_neither_logs_nor_saves():
    with pytest.raises(GaudiError, match=r"first at step 6\. No checkpoint was saved"):
        trainer(spoil_gradient(6), logging_strategy="no", save_strategy="no").train()


def test_going_on_drops_the_gradient_and_keeps_the_last_good_checkpoint():
    flags = {"continue_on_nan": True, "save_steps": 1, "save_total_limit": 1, "logging_steps": 1}
    made = trainer(spoil_loss(3), spoil_gradient(3), **flags)
    with pytest.warns(GaudiWarning, match="step 3.*Going on.*checkpoint-2") as heard:
        made.train()
    losses = [log["loss"] for log in made.state.log_history if "loss" in log]
    assert [math.isnan(loss) for loss in losses] == [False, False, True, False, False, False]
    assert len(tiny.our_warnings(heard)) == 1
    assert all(w.isfinite().all() for w in load_file("out/checkpoint-6/model.safetensors").values())
    trainer(**flags, max_steps=8).train(resume_from_checkpoint=True)
    assert runs.steps_in() == [2, 8]


def test_the_stock_filter_cannot_hide_a_nan():
    made = trainer(spoil_loss(3), logging_nan_inf_filter=True)
    with pytest.warns(GaudiWarning, match="is not used"), pytest.raises(GaudiError, match="is nan"):
        made.train()


@pytest.mark.hpu
def test_an_overflow_under_loss_scaling_is_routine():
    trainer(spoil_gradient(3, math.inf), fp16=True, save_steps=3).train()
    assert Path("out/checkpoint-6").exists()


def test_minus_infinity_in_a_weight_is_a_mask():
    made = trainer(save_steps=3)
    made.model.transformer.wpe.weight.data[-1] = -math.inf
    assert made.train().global_step == 6


def test_the_last_good_checkpoint_outlasts_the_best_ones_clean_up():
    flags = {"eval_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    with pytest.warns(GaudiWarning, match="checkpoint-2, and it is kept"):
        trainer(spoil_gradient(3), continue_on_nan=True, save_total_limit=1, **flags).train()
    assert runs.steps_in()[0] == 2


@pytest.mark.without_sdk
def test_a_child_of_the_run_ends_on_sigterm_and_so_does_the_run_after_its_last_step():
    def fork(**_):
        assert runs.in_child(terminate) == -signal.SIGTERM

    with pytest.raises(SystemExit, match="143"):
        trainer(runs.At(2, fork), runs.At(7, terminate, "on_train_end"), use_cpu=True).train()


@pytest.mark.without_sdk(ranks=2)
def test_a_subclass_may_log_and_save_on_the_first_rank_alone():
    class Quiet(tiny.GaudiTrainer):
        def log(self, *positional):
            if self.is_world_process_zero():
                super().log(*positional)

        def save_model(self, *positional, **keywords):
            if self.args.should_save:
                super().save_model(*positional, **keywords)

    options = {"callbacks": [spoil_loss(3)]}
    made = tiny.trainer(
        trainer_class=Quiet, options=options, use_cpu=True, **FLAGS | {"save_steps": 2}
    )
    with pytest.raises(GaudiError, match=r"loss is nan in steps 3 to 4.*checkpoint-2"):
        made.train()


def test_a_bad_gradient_that_changes_no_loss_stops_a_run_that_never_saves():
    def spoil(model, **_):  # No row is that long, so no loss reads it.
        model.transformer.wpe.weight.register_hook(
            lambda grad: grad.index_fill(0, torch.tensor([63]), math.nan if once.pop() else 0)
        )

    def mend(model, **_):
        model.transformer.wpe.weight.grad.nan_to_num_(0)

    once = [False] * 5 + [True]
    flags = {"save_strategy": "no", "max_grad_norm": 0, "use_cpu": True}
    with pytest.raises(GaudiError, match="gradient is NaN or infinite, first at step 1"):
        trainer(runs.At(1, spoil), runs.At(1, mend, "on_optimizer_step"), **flags).train()


def test_and_so_does_a_bad_last_update():
    with pytest.raises(GaudiError, match="weights are NaN or infinite after step 6"):
        trainer(spoil_update(6), save_strategy="no").train()


def test_going_on_was_asked_for_so_strict_only_logs_it(caplog):
    made = trainer(spoil_gradient(3), continue_on_nan=True, gaudi_strict=True)
    assert made.train().global_step == 6
    assert "Going on, as --continue_on_nan asks" in caplog.text
