"""One picture of a sweep: its history, the trials' curves, and the objective by each parameter."""

import itertools
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from optimum_gaudi_ext.cli.sweeping.folder import replacing
from optimum_gaudi_ext.integrations.optuna import SweepStudy

_COMPLETE, _PRUNED, _BEST, _FAILED = "tab:blue", "darkgray", "tab:orange", "tab:red"


def save_plot(study: SweepStudy, path: Path) -> None:
    with replacing(path) as partial:
        draw(study).savefig(partial, dpi=120)


def draw(study: SweepStudy) -> Figure:
    trials, best = study.finished(), study.ranked()[0]
    count = 2 + len(study.space)
    columns = 2 if count == 4 else 3
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows + 0.4), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    history, curves, *parameters = panels

    _scatter(history, [(trial.number, trial) for trial in trials], best)
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    better = min if study.direction == "minimize" else max
    so_far = list(itertools.accumulate((trial.values[0] for trial in complete), better))
    numbers = [*(trial.number for trial in complete), trials[-1].number]
    history.step(numbers, [*so_far, so_far[-1]], where="post", color=_BEST, label="best so far")
    for trial in [*trials, best]:
        color = {TrialState.PRUNED: _PRUNED, TrialState.FAIL: _FAILED}.get(trial.state, _COMPLETE)
        steps = sorted(trial.intermediate_values)
        curve = [trial.intermediate_values[step] for step in steps]
        curves.plot(steps, curve, ".-", color=_BEST if trial is best else color)
    for axes, (name, form) in zip(parameters, study.space.items(), strict=True):
        sampled = [(trial.params[name], trial) for trial in trials if name in trial.params]
        if isinstance(form, list):
            sampled = [(form.index(value), trial) for value, trial in sampled]
            labels = [str(value)[-24:] for value in form]
            slant = 30 if len("".join(labels)) > 36 else 0
            axes.set_xticks(range(len(form)), labels, rotation=slant, parse_math=False)
            axes.set_xlim(-0.5, len(form) - 0.5)
        elif form["log"]:
            axes.set_xscale("log")
        _scatter(axes, sampled, best)

    values = [value for trial in trials for value in trial.intermediate_values.values()]
    for axes, label in zip(panels, ["trial", "step", *study.space], strict=True):
        axes.set_xlabel(label, parse_math=False)
        axes.set_ylabel(study.metric, parse_math=False)
        axes.grid(alpha=0.25)
        if values and 0 < 30 * min(values) < max(values):  # One diverged trial would flatten all.
            axes.set_yscale("log")
    for axes in (history, curves):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    figure.legend(*history.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _scatter(axes: Axes, points: list[tuple[Any, FrozenTrial]], best: FrozenTrial) -> None:
    for state, label, color in (
        (TrialState.COMPLETE, "complete", _COMPLETE),
        (TrialState.PRUNED, "pruned, at its last step", _PRUNED),
    ):
        if found := [(x, trial.value) for x, trial in points if trial.state == state]:
            axes.scatter(*zip(*found, strict=True), color=color, label=label)
    if failed := [x for x, trial in points if trial.state == TrialState.FAIL]:
        top = axes.get_xaxis_transform()  # They have no value.
        axes.plot(
            failed,
            [1] * len(failed),
            "x",
            color=_FAILED,
            transform=top,
            clip_on=False,
            label="failed",
        )
    x = next(x for x, trial in points if trial.number == best.number)
    axes.scatter([x], best.values, 180, color=_BEST, marker="*", zorder=3, label="best")
