"""What a sweep leaves: the table, `best.json` and the command that repeats the best."""

import json
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from optimum_gaudi_ext.cli.sweep.folder import SweepFolder
from optimum_gaudi_ext.cli.sweep.job import Job
from optimum_gaudi_ext.integrations.optuna import SweepStudy
from optimum_gaudi_ext.runtime.files import write_atomically

BEST_FORMAT = 1
TABLE_LINES = 5


def number_text(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def save_best(study: SweepStudy, job: Job, folder: SweepFolder) -> dict[str, Any]:
    best = study.ranked()[0]
    values = {name: best.params[name] for name in study.space}
    output_dir = str(folder.path / f"trial-{best.number}")
    host, path = best.user_attrs["host"], best.user_attrs["output_dir"]
    if study.shared and (host, path) != (socket.gethostname(), str(Path(output_dir).absolute())):
        output_dir = path if host == socket.gethostname() else f"{host}:{path}"  # Another worker's.
    contents = {
        "format": BEST_FORMAT,
        "trial": best.number,
        "metric": study.metric,
        "direction": study.direction,
        "value": best.value,
        "params": values,
        "output_dir": output_dir,
        "command": job.to_repeat(values, folder.path / f"repeat-{best.number}"),
    }
    write_atomically(folder.best, f"{json.dumps(contents, indent=2)}\n".encode())
    return contents


def print_summary(study: SweepStudy, job: Job, folder: SweepFolder, prunes: bool) -> None:
    from optimum_gaudi_ext.cli.sweep.plot import plot_as_png  # Matplotlib is slow to import.

    best = save_best(study, job, folder)
    finished = study.finished()
    lines = [
        [trial.number, trial.value, *(trial.params[name] for name in study.space)]
        for trial in study.ranked()[:TABLE_LINES]
    ]
    cells = [["trial", study.metric, *study.space], *([*map(number_text, line)] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print()
    for line in cells:
        print("  ".join(map(str.rjust, line, widths)))
    counts = Counter(trial.state.name for trial in finished)
    states = f"{counts['COMPLETE']} complete, {counts['PRUNED']} pruned, {counts['FAIL']} failed"
    print(f"\nTrials: {states}.{_about_pruning(finished) if prunes else ''}")
    for warning in _warnings(study):
        print(f"Warning: {warning}")
    print(
        f"The best one's output is in {best['output_dir']}. To repeat it:\n\n  {best['command']}\n"
    )
    write_atomically(folder.plot, plot_as_png(study))
    print(f"Saved {folder.best} and {folder.plot}")


def _warnings(study: SweepStudy) -> Iterator[str]:
    complete = study.ranked()
    differ = any(trial.params != complete[0].params for trial in complete)
    if differ and complete[0].value == complete[-1].value:
        yield f"every complete trial has the same {study.metric}. Does the job use its flags?"
    if not any(trial.last_step for trial in complete):
        yield f"{study.metric} was reported only at step 0. If the job trains, evaluate after that."


def _about_pruning(trials: list[FrozenTrial]) -> str:
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    pruned = [trial.last_step or 0 for trial in trials if trial.state == TrialState.PRUNED]
    if all(len(trial.intermediate_values.keys() - {0}) < 2 for trial in complete):
        return " Pruning needs evaluations on the way, as with --eval_strategy steps."
    full, *other_lengths = {trial.last_step or 0 for trial in complete}
    if not pruned or other_lengths:  # Then nobody knows how long a pruned one would have run.
        return ""
    saved = sum(max(full - step, 0) for step in pruned)
    return f" Pruning saved {saved:,} of {full * (len(complete) + len(pruned)):,} steps."
