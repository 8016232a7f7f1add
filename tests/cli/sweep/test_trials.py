"""What a sweep does with its trials, and what it leaves."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from optimum_gaudi_ext import report_to_sweep
from optimum_gaudi_ext.cli.sweep import trial
from tests.support import sweeps
from tests.support.processes import python, script
from tests.support.sweeps import best, seen, states, sweep, trials


@pytest.mark.usefixtures("_with_plot")
def test_it_finds_the_best_prunes_the_worst_and_says_so(capsys):
    assert sweep("x: [1, 2, 3, 4, 0.5]", 5) == 0
    assert states() == ["COMPLETE"] * 3 + ["PRUNED", "COMPLETE"]
    assert trials()[0].intermediate_values == {10: 2, 20: 1.5, 30: 1 + 1 / 3, 40: 1.25}
    assert [path.name for path in Path("out/trial-3").glob("epoch-*")] == ["epoch-1"]
    assert best() == {
        "format": 1,
        "trial": 4,
        "metric": "eval_loss",
        "direction": "minimize",
        "value": 0.5,
        "params": {"x": 0.5},
        "output_dir": "out/trial-4",
        "command": "gaudi-ext run loop.py --x 0.5 --output_dir out/repeat-4",
    }
    output = capsys.readouterr()
    assert "trial  eval_loss    x\n    4        0.5  0.5\n    0       1.25    1\n" in output.out
    assert "Pruning saved 30 of 200 steps" in output.out
    assert "5/5" in output.err
    assert Path("out/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_another_metric_and_direction_without_pruning():
    options = ["--metric", "score", "--direction", "maximize", "--pruner", "none"]
    assert sweep("x: [2, 1, 3, 4]", 4, *options) == 0
    assert states() == ["COMPLETE"] * 4
    assert (best()["params"], best()["value"]) == ({"x": 1}, -1.25)


def test_a_small_batch_is_not_pruned_for_needing_more_steps():
    assert sweep("batch-size: [4, 5, 6, 1]", 4) == 0
    assert states() == ["COMPLETE"] * 4


def test_ranges_are_sampled_within_their_bounds_and_never_twice_by_a_rerun():
    space = "x: {low: -1e-5, high: -1e-6}\nbatch-size: {low: 1, high: 5, step: 2}"
    assert sweep(space, 2) == sweep(space, 4) == 0
    assert len({one.params["x"] for one in trials()}) == 4
    for one in trials():
        x, batch = one.params["x"], one.params["batch_size"]
        assert -1e-5 <= x <= -1e-6
        assert batch in (1, 3, 5)
        assert seen(one.number)["argv"][:3] == [f"--x={x}", "--batch-size", str(batch)]


def test_values_reach_the_trial_and_the_repeat_as_they_are():
    value = "a b; touch x $(touch x) '\"$\\frac$"
    assert sweep(json.dumps({"kind": [value]}), 1, out="my out?%41#") == 0
    assert seen(0, "my out?%41#")["argv"][:2] == ["--kind", value]
    assert shlex.split(best("my out?%41#")["command"])[3:5] == ["--kind", value]
    assert sorted(os.listdir()) == ["loop.py", "my out?%41#", "space.yaml"]


def test_failures_are_recorded_with_their_logs_and_the_sweep_goes_on():
    assert sweep("kind: [crash, fine, nan, SIGKILL, SIGTERM, preempted]", 6) == 0
    assert states() == ["FAIL", "COMPLETE", *["FAIL"] * 4]
    assert [one.user_attrs.get("reason") for one in trials()] == [
        "exit status 1: RuntimeError: MODULE:PT_DEVMEM Allocation failed",
        None,
        "eval_loss is nan at step 20",
        "ended by SIGKILL, as when memory runs out",
        *["ended by SIGTERM"] * 2,
    ]
    assert "Traceback" in Path(trials()[0].user_attrs["log"]).read_text()
    assert not Path("out/trial-2/epoch-3").exists()


def test_a_trial_that_will_not_stop_is_killed(monkeypatch):
    monkeypatch.setattr(trial, "SECONDS_TO_EXIT", 0.2)
    assert sweep("x: [1, 2, 3, 4]", 4, flags=["--kind", "stubborn"]) == 0
    assert states()[3] == "PRUNED"


def test_it_stops_if_the_first_few_fail_and_retries_them_once_the_cause_is_fixed(capsys):
    space = "x: [0, 3, 2, 1]"
    Path("broken").touch()
    assert sweep(space, 4) == 2
    assert states() == ["FAIL"] * 3
    assert "raise RuntimeError" in capsys.readouterr().err
    Path("broken").unlink()
    assert sweep(space, 4) == 0
    assert states() == ["FAIL"] * 3 + ["COMPLETE"] * 4
    assert [one.params["x"] for one in trials()[3:]] == [0, 3, 2, 1]
    assert not any("reason" in one.user_attrs for one in trials()[3:])
    assert best()["params"] == {"x": 0}
    assert "Warning" not in capsys.readouterr().out


def test_one_bad_choice_does_not_stop_a_grid():
    assert sweep("kind: [crash, fine]\nx: [3, 2, 1]", 6) == 0
    assert len({tuple(one.params.values()) for one in trials()}) == 6
    assert best()["params"] == {"kind": "fine", "x": 1}


def test_flags_without_a_value(capsys):
    job = script("""
        import argparse, optimum_gaudi_ext as g
        parser = argparse.ArgumentParser()
        parser.add_argument("-b", "--bf16", action="store_true", help="on or off")
        parser.add_argument("--lazy-mode", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--output_dir")
        args = parser.parse_args()
        g.report_to_sweep({"eval_loss": 2 * args.bf16 + args.lazy_mode}, 1)
    """)
    assert sweep("bf16: [true, false]", 2, job=job, out="other") == 2
    assert "unrecognized arguments: False" in capsys.readouterr().err
    assert sweep("bf16: [--bf16, '']\nlazy-mode: [--lazy-mode, --no-lazy-mode]", 4, job=job) == 0
    for one in trials():
        assert one.value == 2 * one.params["bf16"] + one.params["lazy_mode"]
    assert best()["command"].endswith(".py --no-lazy-mode --output_dir out/repeat-1")


def test_results_that_mean_nothing(capsys):
    job = script("import optimum_gaudi_ext as g; g.report_to_sweep({'eval_loss': 1}, 0)")
    assert sweep("x: [1, 2]", 2, job=job) == 0
    output = capsys.readouterr().out
    assert "the same eval_loss" in output
    assert "only at step 0" in output


def test_a_final_evaluation_never_prunes():
    source = sweeps.LOOP.split("for epoch")[0] + (
        "from optimum_gaudi_ext.integrations.trial_reports import send_report\n"
        "for step in range(1, args.batch_size + 1):\n"
        "    send_report({'eval_loss': step / args.batch_size}, step, step == args.batch_size)"
    )
    assert sweep("batch-size: [2, 3, 4, 1]", 4, job=script(source)) == 0
    assert states() == ["COMPLETE"] * 4


def test_quick_crashes_do_not_end_a_slow_trial_that_works():
    assert sweep("kind: [slow, crash, SIGKILL, SIGTERM, fine]", 5, "--parallel", "2") == 0
    assert states() == ["COMPLETE", "FAIL", "FAIL", "FAIL", "COMPLETE"]


def test_a_wrong_metric_costs_one_trial(capsys):
    assert sweep("x: [1, 2]", 9, "--metric", "val_loss") == 2
    assert states() == ["FAIL"]
    assert "--metric can be eval_loss, eval_score" in capsys.readouterr().err


def test_only_the_first_rank_reports_and_nobody_outside_a_sweep(monkeypatch):
    report_to_sweep({"eval_loss": 1.0}, 1)
    monkeypatch.setenv("GAUDI_SWEEP_REPORTS", "reports")
    monkeypatch.setenv("RANK", "1")
    report_to_sweep({"eval_loss": 1.0}, 1)
    assert os.listdir() == []
    assert sweep("x: [1]", 1) == 0  # A launcher's rank is not passed on.


def test_the_call_needs_neither_optuna_nor_torch():
    code = "import sys; from optimum_gaudi_ext import report_to_sweep as r; r({}, 1)"
    python("-c", f"{code}; assert not {{'optuna', 'torch'}} & set(sys.modules)")


@pytest.mark.parametrize(
    ("space", "options", "flags", "message"),
    [
        ("x: [1]", [], ["--x=2"], "Keep one of the two"),
        ("x: [1]", [], ["--output-dir", "a"], "Drop --output_dir"),
        ("x: {low: 2, high: 1}", [], [], "above high"),
        ("x: [1]", ["--parallel", "0"], [], "1 or more"),
        ("x: [1]", ["--storage", ""], [], "--storage is empty"),
        ("x: [1]", ["--space", "none.yaml"], [], "none.yaml can't be read"),
        ("x: [1]", ["--output_dir", "loop.py/out"], [], "loop.py/out"),
    ],
)
def test_a_mistake_is_one_message_before_anything_is_made(space, options, flags, message, capsys):
    assert sweep(space, 1, *options, flags=flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


def test_a_flag_that_the_job_refuses_stops_the_sweep_with_the_jobs_own_words(capsys):
    assert sweep("batch-sise: [1]", 9) == 2
    assert states() == ["FAIL"] * 3
    assert "unrecognized arguments: --batch-sise 1" in capsys.readouterr().err


def test_an_option_of_the_sweep_after_the_job_is_pointed_out():
    job = script(sweeps.LOOP.replace('"--schedule"', '"--metric_for"'))
    with pytest.warns(match="options go before the job"):
        assert sweep("x: [1]", 1, job=job, flags=["--metric", "no"]) == 0


def test_a_missing_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert sweep("x: [1]", 1) == 2
    assert "pip install '.[sweep]'" in capsys.readouterr().err
