import os
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli.sweep.cards import share_cards
from optimum_gaudi_ext.cli.sweep.job import Job
from optimum_gaudi_ext.runtime import sdk
from tests.support.processes import python, script
from tests.support.sweeps import LOOP, command, held, seen, started, states, sweep

JOB = Job("train", [], {})


@pytest.fixture
def _container_with_modules_4_and_6(monkeypatch):
    Path("hl-smi").write_text("#!/bin/sh\necho 0, 6, HL-225, 768 MiB\necho 1, 4, HL-225, 768 MiB\n")
    Path("hl-smi").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.delenv("HABANA_VISIBLE_MODULES", raising=False)
    monkeypatch.setattr(sdk, "is_installed", lambda: True)


def modules(parallel, job=JOB):
    return [card.get("HLS_MODULE_ID") for card in share_cards(parallel, job)]


@pytest.mark.usefixtures("_container_with_modules_4_and_6")
def test_which_modules_are_used(monkeypatch):
    assert modules(2) == ["4", "6"]
    assert modules(1) == [None]
    assert modules(3, Job("train", ["--use_cpu"], {})) == [None] * 3
    assert modules(2, Job("train", ["--use_cpu", "false"], {})) == ["4", "6"]
    with pytest.raises(GaudiError, match="Lower it to 2"):
        modules(3)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "7,3,5")
    assert modules(2) == ["7", "3"]


def test_trials_that_run_at_once_never_share_a_card():
    for number in (0, 2):
        Path(f"hold-trial-{number}").touch()
    words = command("x: [1, 2, 3]", 3, "--parallel", "2")
    with started(words, {"HABANA_VISIBLE_MODULES": "2,5,7", "HLS_MODULE_ID": "7"}):
        held(0), held(2)
    for name in ("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"):
        assert [seen(number)["env"][name] for number in range(3)] == ["2", "5", "5"]


def test_a_broken_card_does_not_use_up_the_trials(monkeypatch, capsys):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "0,1")
    job = script(LOOP.replace('os.path.exists("broken")', 'os.environ["HLS_MODULE_ID"] == "1"'))
    assert sweep("kind: [slow]", 6, "--parallel", "2", job=job) == 0
    assert sorted(states()) == ["COMPLETE"] * 6 + ["FAIL"] * 3
    output = capsys.readouterr().out
    assert "Module 1 crashed 3 trials" in output
    assert "Module 0" not in output


def test_a_job_that_crashes_on_every_card_stops(monkeypatch, capsys):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "0,1")
    assert sweep("x: [1]", 20, "--parallel", "2", flags=["--kind", "crash"]) == 2
    assert states() == ["FAIL"] * 4  # The other card had one when the third failed.
    assert "No trial has worked" in capsys.readouterr().err


@pytest.mark.long(reason="a fresh interpreter imports torch and loads the SDK")
def test_without_hl_smi_another_process_asks_the_sdk():
    words = command("x: [1]", 1, "--parallel", "3")
    env = {"GAUDI_SIMULATOR_CARDS": "2"}
    result = python("-m", "optimum_gaudi_ext", *words, simulated=True, env=env, status=2)
    assert "only the modules 0,1" in result.stderr
