"""`gaudi-ext sweep [options] (script.py | train) [flags]`: the command line."""

import argparse
import importlib.util
import signal
import sys
from pathlib import Path
from typing import NoReturn

from optimum_gaudi_ext.cli.flags import checked_script
from optimum_gaudi_ext.cli.sweep.job import Job
from optimum_gaudi_ext.cli.sweep.space import read_space
from optimum_gaudi_ext.planning.messages import GaudiError, report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GaudiError(f"{message}. The sweep's options go before the job: see its --help.")


def main(argv: list[str]) -> None:
    try:
        options, job = _parse(argv)
        if missing := [n for n in ("optuna", "matplotlib") if not importlib.util.find_spec(n)]:
            raise GaudiError(
                f"A sweep needs {' and '.join(missing)}. Run `pip install '.[sweep]'` in the "
                "project's clone, or `pip install optuna matplotlib`."
            )
        interruption = _sweep(options, job)
    except KeyboardInterrupt:  # No trial runs.
        interruption = signal.SIGINT
    except OSError as error:
        raise GaudiError(str(error)) from None
    if interruption:
        print("Interrupted. Finished trials are kept: the same command goes on.", file=sys.stderr)
        sys.exit(128 + interruption)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, Job]:
    parser = _Parser(
        prog="gaudi-ext sweep",
        allow_abbrev=False,
        description="Search hyperparameters with Optuna. Each trial is a process of its own, and "
        "gets the sampled values as flags. Run the same command to go on after an interruption.",
    )
    add = parser.add_argument
    add("--space", required=True, help="a YAML or JSON file: a list or a range for each flag")
    add("--trials", type=int, default=20, help="in all, over every run and worker (default: 20)")
    add("--output_dir", "--output-dir", required=True, help="for the study, trials and results")
    add("--parallel", type=int, default=1, help="trials at once, each on its own card (default: 1)")
    add("--metric", default="eval_loss", help="the objective (default: eval_loss)")
    add("--direction", choices=("minimize", "maximize"), help="(default: minimize)")
    add("--pruner", choices=("median", "none"), default="median", help="(default: median)")
    add("--storage", help="a database URL, to share a study (default: OUTPUT_DIR/study.db)")
    add("--study_name", "--study-name", default="sweep", help="in that database (default: sweep)")
    add("job", help="a Python file, or `train` for `gaudi-ext train`")
    add("flags", nargs=argparse.REMAINDER, help="passed to every trial as they are")
    options = parser.parse_args(argv)
    for name in ("trials", "parallel"):
        if getattr(options, name) < 1:
            raise GaudiError(f"--{name} must be 1 or more, not {getattr(options, name)}.")
    for name in ("output_dir", "metric", "storage", "study_name"):
        if getattr(options, name) == "":
            raise GaudiError(f"--{name} is empty. Is a variable of the shell unset?")
    if options.direction is None and not options.metric.endswith("loss"):
        report([f"{options.metric} will be minimized. If more is better: --direction maximize."])
    name = options.job if options.job == "train" else checked_script(options.job)
    job = Job(name, options.flags, read_space(options.space))
    for flag in job.given():
        if flag == "output_dir":
            raise GaudiError(f"Each trial gets its own folder. Drop --output_dir after {name}.")
        if flag in job.searched:
            raise GaudiError(f"--{flag} is in the space and after {name}. Keep one of the two.")
        # The job's parser may take --metric as short for --metric_for_best_model.
        if flag in vars(options).keys() - {"job", "flags"}:
            report([f"--{flag} goes to {name}. The sweep's own options go before the job."])
    return options, job


def _sweep(options: argparse.Namespace, job: Job) -> int | None:
    from optimum_gaudi_ext.cli.sweep import cards, runner, summary
    from optimum_gaudi_ext.cli.sweep.folder import locked_folder
    from optimum_gaudi_ext.integrations.optuna_storage import opened_study

    definition = {
        "space": {name: flag.values for name, flag in job.searched.items()},
        "job": job.shown(),
        "metric": options.metric,
        "direction": options.direction or "minimize",
    }
    environments = cards.share_cards(options.parallel, job)
    path, prunes = Path(options.output_dir).expanduser(), options.pruner != "none"
    with (
        locked_folder(path, bool(options.storage)) as folder,
        opened_study(options.storage or path / "study.db", options.study_name, definition) as study,
    ):
        folder.claim_for(study.id)
        study.resume()
        interruption = runner.Runner(study, job, folder, options.trials, prunes).run(environments)
        if study.ranked():
            summary.print_summary(study, job, folder, prunes)
        elif not interruption:
            raise GaudiError(
                f"All {len(study.finished())} trials have failed; their logs are in {path}. "
                "Fix the cause, and run the command again."
            )
    return interruption
