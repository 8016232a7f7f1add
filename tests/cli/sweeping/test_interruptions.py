"""Killed, repeated and competing sweeps."""

import os
import signal
from pathlib import Path

import optuna
import pytest

from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.cli.sweeping import folder
from tests.support.sweeps import best, command, held, started, states, sweep, trials, wait_until

SPACE = "x: {low: 1.0, high: 2.0}"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_no_process_is_left_and_a_rerun_goes_on(how):
    Path("hold-trial-1").touch()
    words = command(SPACE, 3)
    with started(words) as process:
        left = held(1)
        before = trials()
        if how == signal.SIGTERM:  # A scheduler signals the trial too, and this one exits with 0.
            left[0].terminate()
        os.killpg(process.pid, how)
        assert process.wait() == (-how if how == signal.SIGKILL else 128 + how)
        if how == signal.SIGKILL:
            wait_until(lambda: not any(one.is_running() for one in left))
        else:
            assert not any(one.is_running() for one in left)
            assert states() == ["COMPLETE", "WAITING"]
            assert "Traceback" not in process.stdout.read()
    assert best()["trial"] == 0

    Path("hold-trial-1").unlink()
    assert main(words) == 0
    assert states() == ["COMPLETE"] * 3
    assert trials()[0] == before[0]
    assert trials()[1].params == before[1].params
    assert trials()[1].intermediate_values[10] == before[1].params["x"] ** 2 + 1


def test_a_second_sweep_in_the_folder_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(folder, "SECONDS_FOR_LOCK", 0)
    Path("hold-trial-0").touch()
    with started(command(SPACE, 2)):
        running = held(0)
        assert sweep(SPACE, 2) == 2
        assert "Another sweep is running" in capsys.readouterr().err
        assert running[0].is_running()
        assert states() == ["RUNNING"]


def test_a_rerun_must_be_the_same_sweep(capsys):
    assert sweep(SPACE, 1) == 0
    for message, arguments, flags in [
        ("another space", ["x: {low: 1.0, high: 3.0}", 2], []),
        ("another job", [SPACE, 2], ["--kind", "other"]),
        ("another metric", [SPACE, 2, "--metric", "loss"], []),
        ("another direction", [SPACE, 2, "--direction", "maximize"], []),
        ("another study", [SPACE, 2, "--study_name", "other"], []),
    ]:
        assert sweep(*arguments, flags=flags) == 2
        assert message in capsys.readouterr().err
    Path("out").rename("moved")
    assert sweep("x:\n  high: 2.\n  low: 1", 1, out="moved", job="./loop.py") == 0
    assert best("moved")["output_dir"] == "moved/trial-0"
    assert states("sqlite:///moved/study.db") == ["COMPLETE"]


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--storage", "sqlite:///shared.db"], marks=pytest.mark.long)]
)
def test_anything_may_change_while_no_trial_is_complete_or_alive(options, monkeypatch):
    Path("hold-trial-0").touch()
    other = ["x: [7]", 1, *options, "--metric", "score", "--direction", "maximize"]
    with started(command(SPACE, 1, *options)):
        held(0)
        with monkeypatch.context() as patch:
            patch.setattr(folder, "SECONDS_FOR_LOCK", 0)
            assert sweep(*other) == 2
    Path("hold-trial-0").unlink()
    assert sweep(*other, flags=["--kind", "other"]) == 0
    storage = options[1] if options else "sqlite:///out/study.db"
    study = optuna.load_study(study_name="sweep", storage=storage)
    assert study.direction.name == "MAXIMIZE"
    assert [(one.params, one.value) for one in study.trials] == [({"x": 7}, -49.25)]


def test_it_never_writes_over_trials_that_its_study_does_not_know(capsys):
    assert sweep(SPACE, 1) == 0
    Path("out/study.db").write_text("not a database, " * 100)
    assert sweep(SPACE, 1) == 2
    assert "out/study.db can't be used" in capsys.readouterr().err
    Path("out/study.db").unlink()
    assert sweep(SPACE, 1) == 2
    assert "another study" in capsys.readouterr().err
    Path("out/.sweep-id").unlink()
    assert sweep(SPACE, 1) == 2
    assert "is not from a sweep" in capsys.readouterr().err
    assert Path("out/trial-0/epoch-4").exists()
