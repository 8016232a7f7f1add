"""A sweep's Optuna study: sampling, pruning, and which worker runs which trial."""

import contextlib
import itertools
import math
import os
import socket
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import optuna
import psutil  # type: ignore[import-untyped]
from optuna.trial import FrozenTrial, TrialState, create_trial

# A flag's name -> its choices, or its range: low, high, log and perhaps step.
Space = dict[str, list[Any] | dict[str, Any]]
Direction = Literal["minimize", "maximize"]

TRIALS_BEFORE_PRUNING = 3
RANDOM_TRIALS = 5
SECONDS_OF_SILENCE = 120.0  # After which a worker on another machine counts as dead.

# What Optuna raises if another worker finishes a trial between our check and our write.
_unless_finished = contextlib.suppress(RuntimeError)


class SweepStudy:
    """Trials 0 to N-1 make a sweep of N. One that was interrupted waits to be run again."""

    def __init__(
        self,
        study: optuna.Study,
        storage: optuna.storages.BaseStorage,
        stored: Mapping[str, Any],
        alone: bool,
    ) -> None:
        self._study, self._storage, self._alone = study, storage, alone
        self._study_id = storage.get_study_id_from_name(study.study_name)
        self.id: str = stored["id"]
        self.space: Space = dict(stored["space"])
        self.metric: str = stored["metric"]
        self.direction: Direction = stored["direction"]
        self._worker = {"id": uuid.uuid4().hex, "machine": _machine(), "pid": os.getpid()}
        self._heard: dict[int, tuple[Any, float]] = {}

    def _trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def finished(self) -> list[FrozenTrial]:
        return self._trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def ranked(self) -> list[FrozenTrial]:
        """The complete trials, best first."""
        sign = 1 if self.direction == "minimize" else -1
        return sorted(self._trials(TrialState.COMPLETE), key=lambda trial: sign * trial.values[0])

    def has_nothing_to_keep(self) -> bool:
        """No trial is complete, and none may still become so."""
        return not self.ranked() and all(
            self._is_dead(trial.number, trial.system_attrs.get("gaudi_worker", {}))
            for trial in self._trials(TrialState.RUNNING)
        )

    def ask(self, total: int) -> tuple[int, dict[str, Any]] | None:
        """Start a trial, and return its number and values. `None` if all have been started."""
        trials = self._trials()
        if len(trials) >= total and all(t.state != TrialState.WAITING for t in trials[:total]):
            return None
        trial = self._study.ask()
        self._beat(trial.number)
        if trial.number >= total:  # Another worker was quicker.
            self.give_back(trial.number)
            return None
        # Seeded by trial, or each rerun and each worker would sample the same values.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=trial.number, n_startup_trials=RANDOM_TRIALS
        )
        grid = self._grid(total)
        if trial.number < len(grid):
            self._study.sampler = _Fixed(grid[trial.number])
        return trial.number, {name: _suggest(trial, name, self.space[name]) for name in self.space}

    def _grid(self, total: int) -> list[dict[str, Any]]:
        """Every combination, if all are lists and they fit. Sampling would miss some."""
        lists = [form for form in self.space.values() if isinstance(form, list)]
        if len(lists) < len(self.space) or math.prod(map(len, lists)) > total:
            return []
        # Along diagonals, or one bad choice would fail all the first trials and stop the sweep.
        return [
            {name: lists[i][sum(row[i:]) % len(lists[i])] for i, name in enumerate(self.space)}
            for row in itertools.product(*(range(len(choices)) for choices in lists))
        ]

    def note(self, number: int, **paths: Path) -> None:
        notes = {name: str(path.absolute()) for name, path in paths.items()}
        for name, value in {**notes, "host": socket.gethostname()}.items():
            self._storage.set_trial_user_attr(self._trial_id(number), name, value)

    def output_of(self, trial: FrozenTrial, here: Path) -> str:
        """`here`, unless another worker ran the trial somewhere else."""
        host, path = trial.user_attrs["host"], trial.user_attrs["output_dir"]
        if self._alone or (host, path) == (socket.gethostname(), str(here.absolute())):
            return str(here)
        return path if host == socket.gethostname() else f"{host}:{path}"

    def report(self, number: int, step: int, value: float) -> None:
        with _unless_finished:
            if self._is_ours(number):  # `Trial.report` would keep an interrupted attempt's value.
                self._storage.set_trial_intermediate_value(self._trial_id(number), step, value)

    def should_prune(self, number: int, values: Mapping[int, float]) -> bool:
        """Optuna's median rule, on each trial's n-th evaluation.

        By step, a small batch's first epoch would meet a large batch's fourth. The evaluation
        before training tells nothing, and after the last there is nothing to save.
        """
        aligned = optuna.create_study(direction=self.direction)
        for trial in self._trials(TrialState.COMPLETE):
            on_the_way = dict(enumerate(_curve(trial.intermediate_values)[:-1]))
            aligned.add_trial(create_trial(value=trial.value, intermediate_values=on_the_way))
        running = create_trial(
            state=TrialState.RUNNING, intermediate_values=dict(enumerate(_curve(values)))
        )
        return bool(optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING).prune(aligned, running))

    def finish(
        self, number: int, state: TrialState, value: float | None, reason: str
    ) -> FrozenTrial | None:
        """`None` if the trial is no longer this worker's to record."""
        trial_id, values = self._trial_id(number), None if value is None else [value]
        with _unless_finished:
            if self._is_ours(number):
                if reason:
                    self._storage.set_trial_user_attr(trial_id, "reason", reason)
                self._storage.set_trial_state_values(trial_id, state, values)
                return self._storage.get_trial(trial_id)
        return None

    def keep(self, number: int) -> bool:
        """Show that this worker lives, unless another has taken the trial over."""
        with _unless_finished:
            if self._is_ours(number):
                self._beat(number)
                return True
        return False

    def give_back(self, number: int) -> None:
        with _unless_finished:
            if self._is_ours(number):
                self._storage.set_trial_system_attr(self._trial_id(number), "gaudi_worker", {})
                self._storage.set_trial_state_values(self._trial_id(number), TrialState.WAITING)

    def give_back_abandoned(self) -> None:
        for trial in self._trials(TrialState.RUNNING):
            worker = trial.system_attrs.get("gaudi_worker", {})
            if worker.get("id") != self._worker["id"] and self._is_dead(trial.number, worker):
                with _unless_finished:
                    self._beat(trial.number)
                    self.give_back(trial.number)

    def _is_dead(self, number: int, worker: dict[str, Any]) -> bool:
        here = worker.get("machine") == self._worker["machine"]
        if self._alone or (here and not psutil.pid_exists(worker["pid"])):
            return True
        # By our own clock, since those of two machines may differ.
        if number not in self._heard or self._heard[number][0] != worker:
            self._heard[number] = (worker, time.monotonic())
        return time.monotonic() - self._heard[number][1] > SECONDS_OF_SILENCE

    def _beat(self, number: int) -> None:
        beat: dict[str, Any] = {**self._worker, "time": time.time()}
        self._storage.set_trial_system_attr(self._trial_id(number), "gaudi_worker", beat)

    def _is_ours(self, number: int) -> bool:
        trial = self._storage.get_trial(self._trial_id(number))
        owner = trial.system_attrs.get("gaudi_worker", {}).get("id")
        return trial.state == TrialState.RUNNING and owner == self._worker["id"]

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)


class _Fixed(optuna.samplers.RandomSampler):
    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._values = values

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, *_: Any, **__: Any
    ) -> Any:
        return self._values[param_name]


def _suggest(trial: optuna.Trial, name: str, form: list[Any] | dict[str, Any]) -> Any:
    if isinstance(form, list):
        return trial.suggest_categorical(name, form)
    if isinstance(form["low"], int):
        return trial.suggest_int(name, **form)
    return trial.suggest_float(name, **form)


def _curve(values: Mapping[int, float]) -> list[float]:
    return [values[step] for step in sorted(values) if step > 0]


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return uuid.uuid4().hex
