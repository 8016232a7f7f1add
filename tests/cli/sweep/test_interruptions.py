"""Killed, repeated and competing sweeps."""

import os
import signal
from pathlib import Path

import pytest

from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.cli.sweep import folder
from tests.support.sweeps import best, command, held, started, states, sweep, trials, wait_until

pytestmark = pytest.mark.compat
SPACE = "x: {low: 1.0, high: 2.0}"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_no_process_is_left_and_a_rerun_goes_on(how, capsys):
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
            assert states() == ["COMPLETE", "FAIL", "WAITING"]
            assert "Traceback" not in process.stdout.read()
    assert best()["trial"] == 0

    Path("hold-trial-1").unlink()
    assert main(words) == 0
    assert states() == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert trials()[1].user_attrs["reason"] == "interrupted"
    assert trials()[2].user_attrs["retry_of"] == 1
    assert "Trials: 3 complete, 0 pruned, 0 failed" in capsys.readouterr().out
    assert trials()[0] == before[0]
    assert trials()[2].params == before[1].params
    assert trials()[2].intermediate_values[10] == before[1].params["x"] ** 2 + 1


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


def test_an_interrupted_grid_still_tries_each_combination_once():
    Path("hold-trial-0").touch(), Path("hold-trial-1").touch()
    words = command("x: [1, 2]\nkind: [fine, other]", 4, "--parallel", "2", "--pruner", "none")
    with started(words):
        held(0), held(1)
    assert main(words) == 0
    assert states() == ["FAIL"] * 2 + ["COMPLETE"] * 4
    assert len({(one.params["x"], one.params["kind"]) for one in trials()[2:]}) == 4


def test_a_changed_sweep_deletes_no_failed_trial(capsys):
    assert sweep("kind: [crash]", 1) == 2
    before = trials()
    assert sweep("kind: [fine]", 1) == 2
    assert "name another --output_dir" in capsys.readouterr().err
    assert trials() == before
    assert "Traceback" in Path("out/trial-0.log").read_text()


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
