"""Sweeps of real trainers."""

import shlex
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.integrations.trial_reports import FILE_VARIABLE, Reports, trial_environment
from tests.support import tiny
from tests.support.processes import gaudi_ext, python, script
from tests.support.sweeps import best, command, states, trials

# The sweep must leave torch, and with it the SDK and the cards, to the trials.
SWEEP = """
import sys
from optimum_gaudi_ext.cli.main import main
status = main(sys.argv[1:])
assert not {"torch", "habana_frameworks"} & set(sys.modules)
sys.exit(status)
"""


@contextmanager
def answering(monkeypatch, stop_at=None):
    """Stands in for the sweep, and yields the reports that it gets."""
    reports, received, done = Reports(Path("reports")), [], threading.Event()
    monkeypatch.setenv(FILE_VARIABLE, "reports")

    def answer():
        for step, metrics, final in reports.follow(lambda: not done.is_set()):
            received.append((step, metrics, final))
            reports.answer("pruned" if step == stop_at else None)

    threading.Thread(target=answer, daemon=True).start()
    try:
        yield received
    finally:
        done.set()


def test_a_trainer_reports_each_evaluation_and_takes_no_step_once_pruned(monkeypatch):
    with answering(monkeypatch, stop_at=4) as received:
        trainer = tiny.trainer(max_steps=9, eval_strategy="steps", eval_steps=2)
        with pytest.raises(SystemExit, match="pruned"):
            trainer.train()
    logs = [log for log in trainer.state.log_history if "eval_loss" in log]
    assert [(step, metrics["eval_loss"]) for step, metrics, _ in received] == [
        (2, logs[0]["eval_loss"]),
        (4, logs[1]["eval_loss"]),
    ]
    assert trainer.state.global_step == 4


def test_a_trainer_marks_the_evaluations_after_its_last_step(monkeypatch):
    with answering(monkeypatch) as received:
        trainer = tiny.trainer(max_steps=2, eval_strategy="steps", eval_steps=1)
        trainer.train()
        trainer.evaluate()
    assert [(step, final) for step, _, final in received] == [(1, False), (2, True), (2, True)]


def test_a_trainer_refuses_to_train_if_the_script_ignored_the_flags(monkeypatch):
    def train(values, folder="trial"):
        trainer = tiny.trainer(max_steps=1, learning_rate=0.5, output_dir="own/run")
        for name, value in trial_environment(values, Path(folder)).items():
            monkeypatch.setenv(name, value)
        return trainer.train().global_step

    with pytest.raises(GaudiError, match="Parse the flags"):
        train({"learning_rate": 0.1})
    assert not list(Path().glob("own/run/*"))
    assert train({"learning_rate": 0.5}) == train({"learning_rate": 0.1}, "own") == 1
    assert train({"lora_rank": 4}) == 1


def test_the_sweep_itself_imports_no_torch():
    python("-c", SWEEP, *command("x: [1]", 1))


@pytest.mark.long(reason="the trial is a fresh interpreter that imports Transformers")
def test_an_unchanged_script_gets_its_mode_on_the_simulator_whatever_it_imports_first():
    source = """
        import torch
        from transformers import HfArgumentParser
        from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments
        from tests.support import tiny

        (args,) = HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses()
        trainer = GaudiTrainer(tiny.model(), args, train_dataset=tiny.records())
        trainer.train()
        loss = trainer.evaluate(tiny.records())["eval_loss"]
        print("Ran:", args.device, args.gaudi_plan.mode, loss)
    """
    flags = ["--max_steps", "2", "--save_strategy", "no"]
    words = command("use_lazy_mode: [true]", 1, job=script(source), flags=flags)
    python("-c", SWEEP, *words, simulated=True)
    assert f"Ran: hpu:0 lazy {best()['value']}\n" in Path("out/trial-0.log").read_text()


@pytest.mark.long(reason="seven fresh interpreters import Transformers and train")
def test_train_on_two_simulated_cards_with_a_pruned_and_a_diverged_trial():
    Path("data.txt").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    flags = f"--model {tiny.save_language_model('tiny')} --data data.txt --max_length 16"
    flags += " --max_steps 9 --eval_strategy steps --eval_steps 3 --use_habana --use_lazy_mode"
    space = "learning_rate: [3e-3, 1e-2, 5e-3, 1e30, 1e-7, 1e-8]"
    words = command(space, 6, "--parallel", "2", job="train", flags=flags.split())
    python("-c", SWEEP, *words, simulated=True)
    assert states()[:4] == ["COMPLETE"] * 3 + ["FAIL"]
    assert (states()[5], trials()[5].last_step) == ("PRUNED", 3)
    assert not list(Path("out/trial-5").glob("checkpoint-*"))
    repeated = gaudi_ext(*shlex.split(best()["command"])[1:], simulated=True)
    assert f"after: {best()['value']:.4f}" in repeated.stdout
