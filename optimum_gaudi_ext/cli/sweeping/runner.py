"""Keeps every slot busy with a trial, until the study has as many as were asked for."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from optuna.trial import TrialState
from tqdm import tqdm

from optimum_gaudi_ext.cli.sweeping.card_watch import CRASHES_IN_A_ROW, CardWatch
from optimum_gaudi_ext.cli.sweeping.folder import SweepFolder
from optimum_gaudi_ext.cli.sweeping.job import Job
from optimum_gaudi_ext.cli.sweeping.process import TrialProcess, last_lines
from optimum_gaudi_ext.cli.sweeping.summary import number_text, save_best
from optimum_gaudi_ext.cli.sweeping.trial import RunningTrial
from optimum_gaudi_ext.integrations.optuna import SweepStudy
from optimum_gaudi_ext.integrations.trial_reports import describing
from optimum_gaudi_ext.planning.messages import GaudiError

EARLY_FAILURES = 3
SECONDS_BETWEEN_LOOKS = 2.0  # At the study, when no trial of ours has ended.


class Runner:
    def __init__(
        self, study: SweepStudy, job: Job, folder: SweepFolder, trials: int, prunes: bool
    ) -> None:
        self._study, self._job, self._folder = study, job, folder
        self._trials, self._prunes = trials, prunes
        self._running: dict[int, RunningTrial] = {}  # By slot.
        self._failed: list[RunningTrial] = []
        self._cards = CardWatch()

    def run(self, slots: list[dict[str, str]]) -> int | None:
        """Return the number of the signal that interrupted the sweep, if one did."""
        done = min(len(self._study.finished()), self._trials)
        bar = tqdm(total=self._trials, initial=done, unit="trial", smoothing=0, miniters=0)
        with _noting_signals() as signals, bar:
            try:
                next_look = 0.0
                while not signals:
                    if time.monotonic() >= next_look:
                        next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
                        if not self._keep_busy(slots, bar):
                            break
                    ended = [s for s, t in self._running.items() if t.has_ended(self._prunes)]
                    # A scheduler's SIGTERM may reach a trial first, and then its end is no result.
                    time.sleep(0.2 if ended else 0.02)
                    for slot in [] if signals else ended:
                        self._settle(slot, slots)
                        next_look = 0.0
            finally:
                for trial in self._running.values():
                    trial.process.kill()
                for trial in [*self._running.values(), *self._cards.held]:
                    self._study.give_back(trial.number)
        return signals[0] if signals else None

    def _keep_busy(self, slots: list[dict[str, str]], bar: tqdm) -> bool:
        """Whether anything is left to do, here or by another worker."""
        for slot, trial in list(self._running.items()):
            if not self._study.keep(trial.number):
                self._running.pop(slot).process.kill()
                _say(f"Trial {trial.number} was taken over by another worker.")
        for trial in list(self._cards.held):
            if not self._study.keep(trial.number):
                self._cards.release(trial)
        self._study.give_back_abandoned()
        finished = sum(trial.number < self._trials for trial in self._study.finished())
        if best := self._study.ranked()[:1]:
            bar.set_postfix_str(f"best {self._study.metric} {number_text(best[0].value)}", False)
        if finished != bar.n or sys.stderr.isatty():  # A log file needs no ticking clock.
            bar.update(finished - bar.n)
        if self._looks_broken():
            if not self._running:  # Or one of those may yet work: crashes are quicker.
                raise GaudiError(self._failure_message())
            return True
        for slot, variables in enumerate(slots):
            if slot not in self._running and not self._cards.is_retired(slot):
                self._start(slot, variables)
        if not self._running:
            for trial in list(self._cards.held):  # No other card can take them.
                self._cards.release(trial)
                self._record(trial)
        return bool(self._running) or finished < self._trials

    def _start(self, slot: int, variables: dict[str, str]) -> None:
        again = self._cards.take_for(slot)
        asked = (again.number, again.params) if again else self._study.ask(self._trials)
        if asked is None:
            return
        number, values = asked
        folder = self._folder
        folder.clear(number)
        self._study.note(number, output_dir=folder.trial(number), log=folder.log(number))
        command = self._job.command(values.items(), folder.trial(number))
        variables = {**variables, **describing(values.items(), folder.trial(number))}
        process = TrialProcess(command, folder.log(number), variables, [folder.lock])
        self._running[slot] = RunningTrial(number, values, process, self._study, bool(again))

    def _settle(self, slot: int, slots: list[dict[str, str]]) -> None:
        trial = self._running.pop(slot)
        module = slots[slot].get("HLS_MODULE_ID") if len(slots) > 1 else None
        if module is None or not self._cards.holds_back(trial, slot):
            self._record(trial)
            return
        _say(f"Trial {trial.number} crashed on module {module}, and waits: {trial.outcome()[2]}")
        if self._cards.is_retired(slot):
            _say(
                f"Module {module} has crashed {CRASHES_IN_A_ROW} trials in a row. It gets no more, "
                "unless they fail on another card too. `gaudi-ext doctor` checks the host."
            )

    def _record(self, trial: RunningTrial) -> None:
        state, value, reason = trial.outcome()
        recorded = self._study.finish(trial.number, state, value, reason)
        if recorded is None:
            return
        values = ", ".join(f"{name} {number_text(v)}" for name, v in recorded.params.items())
        if state == TrialState.FAIL:
            self._failed.append(trial)
            result = f"failed: {reason} (see {trial.process.log})"
        elif state == TrialState.PRUNED:
            result = f"was pruned: {reason}"
        else:
            result = f"has {self._study.metric} {number_text(value)}"
            save_best(self._study, self._job, self._folder)
        _say(f"Trial {trial.number} ({values}) {result}")

    def _looks_broken(self) -> bool:
        failed = self._failed
        enough = min(EARLY_FAILURES, self._trials)
        if len(failed) < enough and not any(trial.lacks_metric for trial in failed):
            return False
        trains = any(step > 0 for trial in self._running.values() for step in trial.values)
        return not trains and not self._study.ranked()

    def _failure_message(self) -> str:
        last = self._failed[-1]
        return "\n".join(
            [
                "No trial has worked, so the sweep stops.",
                *(f"Trial {trial.number}: {trial.outcome()[2]}" for trial in self._failed),
                f"The end of {last.process.log}:",
                *(f"    {line}" for line in last_lines(last.process.log, 15)),
                "Run the command again once that is mended: it starts anew.",
            ]
        )


def _say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """An exception at any moment could land between a trial's start and its record."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
