"""Answers a running trial's reports, and decides how it ended."""

import math
import time
from typing import NamedTuple

from optuna.trial import TrialState

from optimum_gaudi_ext.cli.sweep.process import TrialProcess
from optimum_gaudi_ext.integrations.optuna import SweepStudy

SECONDS_TO_EXIT = 5.0  # For a trial that was told to stop, before it is killed.


class Result(NamedTuple):
    state: TrialState
    value: float | None = None
    reason: str = ""
    lacks_metric: bool = False
    crashed_at_start: bool = False


def wait_for_result(process: TrialProcess, number: int, study: SweepStudy, prunes: bool) -> Result:
    values: dict[int, float] = {}
    value, reported = None, set[str]()
    try:
        for step, metrics, final in process.reports.follow(process.is_running):
            reported |= metrics.keys()
            # `eval_` may be left out, as in metric_for_best_model.
            name = study.metric if study.metric in metrics else f"eval_{study.metric}"
            for watched in (name, "eval_loss"):
                if not math.isfinite(metrics.get(watched, 0)):
                    reason = f"{watched} is {metrics[watched]} at step {step}"
                    return _stop(process, Result(TrialState.FAIL, None, reason))
            if name in metrics:
                value = values[step] = metrics[name]
                study.report(number, step, value)
                if prunes and not final and study.should_prune(values):
                    reason = f"worse than the median at step {step}"
                    return _stop(process, Result(TrialState.PRUNED, value, reason))
            process.reports.answer(None)
    finally:
        process.close()
    if reason := process.why_it_failed():
        return Result(TrialState.FAIL, None, reason, crashed_at_start=not reported)
    if value is not None:
        return Result(TrialState.COMPLETE, value)
    fix = "Pass --eval_strategy to a GaudiTrainer, or call report_to_sweep() in a loop"
    if reported:
        fix = f"--metric can be {', '.join(sorted(reported))}"
    reason = f"it never reported {study.metric}. {fix}"
    return Result(TrialState.FAIL, None, reason, lacks_metric=True)


def _stop(process: TrialProcess, result: Result) -> Result:
    process.reports.answer(result.reason)
    deadline = time.monotonic() + SECONDS_TO_EXIT
    for _ in process.reports.follow(lambda: process.is_running() and time.monotonic() < deadline):
        process.reports.answer(result.reason)  # A `finally` block may evaluate once more.
    return result
