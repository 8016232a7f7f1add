"""Asks the job itself, through `--help`, whether it takes the flags and values of a sweep."""

import difflib
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from optimum_gaudi_ext.cli.sweeping.job import Job
from optimum_gaudi_ext.cli.sweeping.process import TrialProcess, last_lines
from optimum_gaudi_ext.integrations.optuna import Space
from optimum_gaudi_ext.integrations.trial_reports import IGNORED_FLAGS, describing
from optimum_gaudi_ext.planning.messages import GaudiError, report

SECONDS_FOR_HELP = 120
_SWEEP_OPTIONS = (
    "space",
    "trials",
    "parallel",
    "metric",
    "direction",
    "pruner",
    "storage",
    "study_name",
)
_OPTIONS_FIRST = "The sweep's options go before the job."
_FLAG = r"(?<![\w-])--\w+(?:[.-]\w+)*"


def checked_job(job: Job, space: Space) -> Job:
    """Return the job, knowing how it spells each flag."""
    given = job.given()
    if "output_dir" in given:
        raise GaudiError(f"Each trial gets its own folder. Drop --output_dir after {job.name}.")
    if both := [name for name in space if name in given]:
        raise GaudiError(f"--{both[0]} is in the space and after {job.name}. Keep one of the two.")

    usage = _help(job, space)
    listed = _by_name(re.findall(_FLAG, usage))
    if not listed:
        report([f"{job.name} lists no flags for --help, so those of the space can't be checked."])
        return job
    source = "" if job.name == "train" else Path(job.name).read_text(errors="replace")
    unlisted = _by_name(re.findall(r"""["'](--\w[\w.-]*)["']""", source))  # help=SUPPRESS
    known = {**unlisted, **listed}
    if "output_dir" not in known:
        raise GaudiError(f"{job.name} needs a flag --output_dir, to get each trial's own folder.")
    unknown = [name for name in space if name not in known]
    if not re.search("parse_known|return_remaining_strings|ignore_unknown", source):
        # Argparse would take --metric as short for --metric_for_best_model.
        unknown += [name for name in given if name in _SWEEP_OPTIONS and name not in known]
        if job.name == "train" or "parse_args" in source:  # Another module's parser may take any.
            unknown += [name for name in given if not any(flag.startswith(name) for flag in known)]
    if unknown:
        close = difflib.get_close_matches(unknown[0], known, 1)
        hint = (
            f"Did you mean {known[close[0]]}?" if close else "Its --help lists those that it has."
        )
        where = "in the space" if unknown[0] in space else "after it"
        if unknown[0] in _SWEEP_OPTIONS and unknown[0] in given:
            hint = _OPTIONS_FIRST
        raise GaudiError(f"{job.name} has no flag --{unknown[0]}, which is {where}. {hint}")
    job = replace(job, spellings=known, switches=_switches(usage))
    for name in space.keys() & job.switches.keys():
        if not all(choice in (True, False) for choice in space[name]):
            raise GaudiError(f"{known[name]} takes no value. In the space, give it [true, false].")
    if any(known[name] != f"--{name}" for name in space):
        _help(job, space)  # It has not seen the values under these spellings.
    return job


def _switches(usage: str) -> dict[str, str]:
    """The flags that the help lists with no value after them."""
    entries = re.findall(r"^  (-[\w.-]+(?:(?:,| /) -[\w.-]+)*)(?:  |$)", usage, re.MULTILINE)
    with_values = re.findall(rf"\[({_FLAG}) [^|]", usage)  # An epilog may list those bare too.
    return _by_name([f for f in re.findall(_FLAG, " ".join(entries)) if f not in with_values])


def _help(job: Job, space: Space) -> str:
    """Argparse converts and checks every value that comes before `--help`."""
    values = [
        (name, value)
        for name, form in space.items()
        for value in (form if isinstance(form, list) else (form["low"], form["high"]))
    ]
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "help.log"), Path(folder, "out")
        variables = describing(values, out, probe=True)
        process = TrialProcess([*job.command(values, out), "--help"], log, variables)
        deadline = time.monotonic() + SECONDS_FOR_HELP
        try:  # A script that ignores the flag starts to train.
            while (status := process.status()) is None:
                if process.reports.take() or time.monotonic() > deadline:
                    return ""
                time.sleep(0.02)
        finally:
            process.kill()
        output = log.read_text(errors="replace")
        if IGNORED_FLAGS in output:
            raise GaudiError(IGNORED_FLAGS)
        if refusal := re.search(r"error: (argument --.*|ambiguous option.*)", output):
            named = re.findall(r"--(\w+)", refusal[1])
            if named and named[0] in _SWEEP_OPTIONS and "ambiguous" in refusal[1]:
                raise GaudiError(f"{job.name} has no flag --{named[0]}. {_OPTIONS_FIRST}")
            raise GaudiError(f"{job.name} refuses a flag or a value of the space: {refusal[1]}")
        if status and re.search(r"^(ModuleNotFound|Import|Syntax|Indentation)Error", output, re.M):
            raise GaudiError("\n".join([f"{job.name} does not start:", *last_lines(log, 8)]))
    usage = re.search(r"usage:.*", output, re.IGNORECASE | re.DOTALL)
    return usage[0] if usage and not status else ""


def _by_name(flags: list[str]) -> dict[str, str]:
    """The first spelling wins."""
    return {flag[2:].replace("-", "_"): flag for flag in reversed(flags)}
