"""Keeps every card busy with a trial, until the study has as many as were asked for."""

import signal
import socket
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from optuna import Trial
from optuna.trial import TrialState
from tqdm import tqdm

from optimum_gaudi_ext.cli.sweep.folder import SweepFolder
from optimum_gaudi_ext.cli.sweep.job import Job
from optimum_gaudi_ext.cli.sweep.log import clean
from optimum_gaudi_ext.cli.sweep.process import TrialProcess
from optimum_gaudi_ext.cli.sweep.summary import number_text, save_best
from optimum_gaudi_ext.cli.sweep.trial import Result, wait_for_result
from optimum_gaudi_ext.integrations.optuna import SweepStudy, queue_retry
from optimum_gaudi_ext.integrations.trial_reports import trial_environment
from optimum_gaudi_ext.planning.messages import GaudiError

EARLY_FAILURES = 3
CRASHES_IN_A_ROW = 3  # After which a card is left out, or a broken one would use up every trial.
HEARTBEAT_SECONDS = 2.0
SECONDS_FOR_SIGNAL = 0.2  # A scheduler's SIGTERM may reach a trial first. Its end is no result.


class _Running(NamedTuple):
    trial: Trial
    process: TrialProcess
    card: dict[str, str]


class Runner:
    def __init__(self, study: SweepStudy, job: Job, folder: SweepFolder, total: int, prunes: bool):
        self._study, self._job, self._folder = study, job, folder
        self._total, self._prunes = total, prunes
        self._running: dict[Future[Result], _Running] = {}
        self._ended: SimpleQueue[Future[Result]] = SimpleQueue()
        self._failed: list[tuple[_Running, Result]] = []
        self._crashes: dict[str, list[int]] = {}  # The latest trials, by module.

    def run(self, cards: list[dict[str, str]]) -> int | None:
        """Return the number of the signal that interrupted the sweep, if one did."""
        free, signals = list(cards), list[int]()
        done = min(len(self._study.finished()), self._total)
        with ExitStack() as cleanup:
            # Only noted: an exception could land between a trial's start and its record.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before = signal.signal(number, lambda number, _: signals.append(number))
                    cleanup.callback(signal.signal, number, before)
            bar = cleanup.enter_context(tqdm(total=self._total, initial=done, unit="trial"))
            threads = cleanup.enter_context(ThreadPoolExecutor(len(cards)))
            cleanup.callback(self._interrupt_trials)
            while not signals and self._has_work(bar):
                while free and not self._looks_broken() and (trial := self._study.ask(self._total)):
                    self._start(trial, free.pop(0), threads)
                with suppress(Empty):
                    ended = self._ended.get(timeout=HEARTBEAT_SECONDS)
                    time.sleep(SECONDS_FOR_SIGNAL)
                    if not signals:
                        self._record(self._running[ended], ended.result())
                        trial, _, card = self._running.pop(ended)
                        is_last = not (free or self._running)
                        if is_last or self._card_works(card, trial, ended.result()):
                            free.append(card)
        return signals[0] if signals else None

    def _has_work(self, bar: tqdm) -> bool:
        """Whether anything is left to do, here or by another worker."""
        self._study.heartbeat(running.trial.number for running in self._running.values())
        alive = {trial.number for trial in self._study.trials(TrialState.RUNNING)}
        for trial, process, _ in self._running.values():
            if trial.number not in alive:  # Another worker has taken it over.
                process.kill()
        if (finished := min(len(self._study.finished()), self._total)) != bar.n:
            bar.update(finished - bar.n)
        if not self._running and self._looks_broken():  # A running trial may yet work.
            raise GaudiError(self._failure_message())
        return bool(self._running) or finished < self._total

    def _start(self, trial: Trial, card: dict[str, str], threads: ThreadPoolExecutor) -> None:
        output_dir, log = self._folder.make_room_for(trial.number)
        trial.set_user_attr("output_dir", str(output_dir.absolute()))
        trial.set_user_attr("log", str(log.absolute()))
        trial.set_user_attr("host", socket.gethostname())
        command = self._job.command(trial.params, output_dir)
        if "retry_of" in trial.user_attrs:  # Earlier releases left secrets in a killed log.
            for failed in self._study.optuna.get_trials(deepcopy=False, states=[TrialState.FAIL]):
                clean(log.with_stem(f"trial-{failed.number}"), command)
        variables = {**card, **trial_environment(trial.params, output_dir)}
        process = TrialProcess(command, log, variables, self._folder.lock)
        future = threads.submit(wait_for_result, process, trial.number, self._study, self._prunes)
        self._running[future] = _Running(trial, process, card)
        future.add_done_callback(self._ended.put)

    def _record(self, running: _Running, result: Result) -> None:
        if not self._study.tell(running.trial.number, result.state, result.value, result.reason):
            outcome = "was taken over by another worker."
        elif result.state == TrialState.FAIL:
            self._failed.append((running, result))
            outcome = f"failed: {result.reason} (see {running.process.log})"
        elif result.state == TrialState.PRUNED:
            outcome = f"was pruned: {result.reason}"
        else:
            best = number_text(save_best(self._study, self._job, self._folder)["value"])
            outcome = f"has {self._study.metric} {number_text(result.value)}; the best is {best}"
        values = ", ".join(f"{name} {number_text(v)}" for name, v in running.trial.params.items())
        tqdm.write(f"Trial {running.trial.number} ({values}) {outcome}")
        sys.stdout.flush()

    def _card_works(self, card: dict[str, str], trial: Trial, result: Result) -> bool:
        module = card.get("HLS_MODULE_ID", "")
        before = self._crashes.get(module, [])
        crashed = self._crashes[module] = [*before, trial.number] if result.crashed_at_start else []
        if not module or len(crashed) < CRASHES_IN_A_ROW:
            return True
        tqdm.write(f"Module {module} crashed {len(crashed)} trials in a row. Others retry them.")
        for failed in self._study.trials(TrialState.FAIL):
            if failed.number in crashed:
                queue_retry(self._study.optuna, failed)
        return False

    def _interrupt_trials(self) -> None:
        for running in self._running.values():  # All of them first: the database may be gone.
            running.process.kill()
        for running in self._running.values():
            self._study.interrupt(running.trial.number)

    def _looks_broken(self) -> bool:
        enough = len(self._failed) >= min(EARLY_FAILURES, self._total)
        if not enough and not any(result.lacks_metric for _, result in self._failed):
            return False
        trains = any(trial.last_step for trial in self._study.trials(TrialState.RUNNING))
        return not (self._running and trains) and not self._study.ranked()

    def _failure_message(self) -> str:
        last = self._failed[-1][0].process
        lines = [f"Trial {one.trial.number}: {result.reason}" for one, result in self._failed]
        lines += [f"The end of {last.log}:", *(f"    {line}" for line in last.last_lines(15))]
        lines += ["Fix that and run the command again, with another --output_dir if it changes."]
        return "\n".join(["No trial has worked, so the sweep stops.", *lines])
