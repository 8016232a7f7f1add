"""A sweep's Optuna study: sampling, pruning, and running an interrupted trial again.

It uses ask and tell: `study.optimize(n_jobs=...)` runs more trials than were asked for, gives one
queued trial to two threads on SQLite, and crashes if another worker takes a trial over.
"""

import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import PartialFixedSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

# A flag's name -> its choices, or its range: low, high, log and perhaps step.
Space = dict[str, list[Any] | dict[str, Any]]

TRIALS_BEFORE_PRUNING = 3
RANDOM_TRIALS = 5


class SweepStudy:
    def __init__(self, study: optuna.Study, storage: optuna.storages.RDBStorage, shared: bool):
        self.optuna, self._storage, self.shared = study, storage, shared
        stored = study.user_attrs["gaudi_sweep"]
        self.id, self.metric, self.direction = stored["id"], stored["metric"], stored["direction"]
        self.space: Space = stored["space"]

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Those that count towards `--trials`: a retry takes the place of the trial it repeats."""
        latest = {_first_number(trial): trial for trial in self.optuna.get_trials(deepcopy=False)}
        return [trial for trial in latest.values() if not states or trial.state in states]

    def finished(self) -> list[FrozenTrial]:
        return self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def ranked(self) -> list[FrozenTrial]:
        """The complete trials, best first."""
        sign = 1 if self.direction == "minimize" else -1
        return sorted(self.trials(TrialState.COMPLETE), key=lambda trial: sign * trial.values[0])

    def resume(self) -> None:
        """Queue what an earlier run left unfinished, and its failures if nothing has worked."""
        for trial in self.trials(TrialState.RUNNING, TrialState.WAITING):
            if self.shared and trial.state == TrialState.RUNNING:
                self._storage.record_heartbeat(self._id(trial.number))  # Or it may never go stale.
            elif trial.state == TrialState.RUNNING or "log" in trial.user_attrs:
                self.interrupt(trial.number)  # 0.1.0 left an interrupted trial waiting.
        if not self.trials(TrialState.COMPLETE, TrialState.RUNNING):
            for trial in self.trials(TrialState.FAIL):
                queue_retry(self.optuna, trial)

    def ask(self, total: int) -> optuna.Trial | None:
        """Start a trial and sample its values. `None` if `total` have been started."""
        if len(self._started()) >= total:
            return None
        trial = self.optuna.ask()
        if sum(other.number < trial.number for other in self._started()) >= total:
            self._storage.set_trial_state_values(self._id(trial.number), TrialState.WAITING)
            return None  # Another worker was quicker.
        self._storage.record_heartbeat(self._id(trial.number))
        # Seeded by trial, or each rerun and each worker would sample the same values.
        self.optuna.sampler = TPESampler(seed=trial.number, n_startup_trials=RANDOM_TRIALS)
        position = [other.number for other in self.trials()].index(trial.number)
        if combination := _combination(self.space, position, total):
            self.optuna.sampler = PartialFixedSampler(combination, RandomSampler())
        for name, form in self.space.items():
            if isinstance(form, list):
                trial.suggest_categorical(name, form)
            elif isinstance(form["low"], int):
                trial.suggest_int(name, **form)
            else:
                trial.suggest_float(name, **form)
        return trial

    def heartbeat(self, numbers: Iterable[int]) -> None:
        """Show that these trials still run, and retry those of workers that have gone silent."""
        if self.shared:
            for number in numbers:
                self._storage.record_heartbeat(self._id(number))
            optuna.storages.fail_stale_trials(self.optuna)

    def report(self, number: int, step: int, value: float) -> None:
        with suppress(UpdateFinishedTrialError):  # `Trial.report` would keep a step's first value.
            self._storage.set_trial_intermediate_value(self._id(number), step, value)

    def should_prune(self, values: dict[int, float]) -> bool:
        """Optuna's median rule, on each trial's n-th evaluation.

        By step, a small batch's first epoch would meet a large batch's fourth. The evaluation
        before training tells nothing, and after the last there is nothing to save.
        """
        aligned = optuna.create_study(direction=self.direction)
        for trial in self.trials(TrialState.COMPLETE):
            curve = dict(enumerate(_curve(trial.intermediate_values)[:-1]))
            aligned.add_trial(create_trial(value=trial.value, intermediate_values=curve))
        curve = dict(enumerate(_curve(values)))
        running = create_trial(state=TrialState.RUNNING, intermediate_values=curve)
        return bool(optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING).prune(aligned, running))

    def tell(self, number: int, state: TrialState, value: float | None, reason: str) -> bool:
        """`False` if another worker has taken the trial over."""
        with suppress(UpdateFinishedTrialError):
            if reason:
                self._storage.set_trial_user_attr(self._id(number), "reason", reason)
            values = None if value is None else [value]
            return self._storage.set_trial_state_values(self._id(number), state, values)
        return False

    def interrupt(self, number: int) -> None:
        if not (trial := self._storage.get_trial(self._id(number))).state.is_finished():
            queue_retry(self.optuna, trial)  # First, so that no kill loses its values.
            self.tell(number, TrialState.FAIL, None, "interrupted")

    def _started(self) -> list[FrozenTrial]:
        return [trial for trial in self.trials() if trial.state != TrialState.WAITING]

    def _id(self, number: int) -> int:
        study_id = self._storage.get_study_id_from_name(self.optuna.study_name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)


def queue_retry(study: optuna.Study, trial: FrozenTrial) -> None:
    """Optuna's own retry callback would also copy the trial's `reason` and `log`."""
    study.enqueue_trial(trial.params, {"retry_of": _first_number(trial)})


def _first_number(trial: FrozenTrial) -> int:
    return int(trial.user_attrs.get("retry_of", trial.number))


def _combination(space: Space, position: int, total: int) -> dict[str, Any]:
    """If all are lists that `total` covers. `GridSampler` would repeat those of a 0.1.0 study."""
    lists = [form for form in space.values() if isinstance(form, list)]
    if len(lists) < len(space) or not position < math.prod(map(len, lists)) <= total:
        return {}
    # Along diagonals, or one bad choice would fail all the first trials and stop the sweep.
    point = list(itertools.product(*(range(len(choices)) for choices in lists)))[position]
    return {name: lists[i][sum(point[i:]) % len(lists[i])] for i, name in enumerate(space)}


def _curve(values: dict[int, float]) -> list[float]:
    return [values[step] for step in sorted(values) if step > 0]
