"""One running trial: hears its reports, and decides how it ended."""

import math
import time
from typing import Any

from optuna.trial import TrialState

from optimum_gaudi_ext.cli.sweeping.process import TrialProcess
from optimum_gaudi_ext.integrations.optuna import SweepStudy

SECONDS_TO_LEAVE = 5.0  # For a trial that was told to stop, before it is killed.


class RunningTrial:
    def __init__(
        self,
        number: int,
        params: dict[str, Any],
        process: TrialProcess,
        study: SweepStudy,
        is_second_run: bool,
    ) -> None:
        self.number, self.process, self._study = number, process, study
        self.params, self.is_second_run = params, is_second_run
        self.values: dict[int, float] = {}
        self.lacks_metric = False
        self._last: float | None = None
        self._other_metrics: set[str] = set()
        self._verdict: tuple[TrialState, str] | None = None
        self._kill_at = math.inf

    def has_ended(self, prunes: bool) -> bool:
        if time.monotonic() > self._kill_at:
            self.process.kill()
        if self.process.status() is not None:
            self.process.kill()
            return True
        if report := self.process.reports.take():
            if self._verdict is None and (verdict := self._hear(*report, prunes)):
                self._verdict, self._kill_at = verdict, time.monotonic() + SECONDS_TO_LEAVE
            self.process.reports.answer(self._verdict[1] if self._verdict else None)
        return False

    def crashed_before_reporting(self) -> bool:
        return bool(self.process.status()) and not (self.values or self._verdict)

    def _hear(
        self, step: int, metrics: dict[str, float], final: bool, prunes: bool
    ) -> tuple[TrialState, str] | None:
        metric = self._study.metric
        name = metric if metric in metrics else f"eval_{metric}"  # As metric_for_best_model does.
        for watched in (name, "eval_loss"):
            if not math.isfinite(metrics.get(watched, 0)):
                return TrialState.FAIL, f"{watched} is {metrics[watched]} at step {step}"
        if name not in metrics:
            self._other_metrics |= metrics.keys()
            return None
        self._last = self.values[step] = metrics[name]
        self._study.report(self.number, step, self._last)
        if prunes and not final and self._study.should_prune(self.number, self.values):
            return TrialState.PRUNED, f"worse than the median at step {step}"
        return None

    def outcome(self) -> tuple[TrialState, float | None, str]:
        """The state, the objective, and the reason unless it is complete."""
        if self._verdict:
            state, reason = self._verdict
            return state, self._last if state == TrialState.PRUNED else None, reason
        if self.process.status():
            return TrialState.FAIL, None, self.process.why_it_failed()
        if self._last is not None:
            return TrialState.COMPLETE, self._last, ""
        self.lacks_metric = True
        fix = "Pass --eval_strategy to a GaudiTrainer, or call report_to_sweep() in a loop"
        if self._other_metrics:
            fix = f"--metric can be {', '.join(sorted(self._other_metrics))}"
        return TrialState.FAIL, None, f"it never reported {self._study.metric}. {fix}"
