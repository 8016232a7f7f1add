"""A job that costs nothing, and ways to sweep it."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import optuna
import psutil

from optimum_gaudi_ext.cli.main import main
from tests.support.processes import environment

LOOP = """
import argparse, json, os, pathlib, signal, subprocess, sys, time
from optimum_gaudi_ext import report_to_sweep

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float, default=0)
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--kind", default="fine")
parser.add_argument("--schedule", choices=["no", "cosine"])
parser.add_argument("--hub_token", "--api-key")
parser.add_argument("--output_dir", type=pathlib.Path)
args = parser.parse_args()
out = args.output_dir
out.mkdir(exist_ok=True)
assert not list(out.iterdir())
(out / "seen.json").write_text(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}))

if args.kind == "crash" or os.path.exists("broken"):
    raise RuntimeError("MODULE:PT_DEVMEM Allocation failed")
if args.kind in ("SIGKILL", "SIGTERM"):
    os.kill(os.getpid(), getattr(signal, args.kind))
while args.kind == "slow" and not os.path.exists(out.parent / "trial-3.log"):
    time.sleep(0.05)
if os.path.exists(f"hold-{out.name}"):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    report_to_sweep({"eval_loss": -1}, 10)
    orphan = "import os, time; os.fork() or (print(os.getpid(), flush=True), time.sleep(300))"
    helper = subprocess.Popen([sys.executable, "-c", orphan], stdout=-1, start_new_session=True)
    (out / "part").write_text(f"{os.getpid()} {int(helper.stdout.readline())}")
    (out / "part").rename(out / "pids")
    time.sleep(300)
for epoch in range(1, 5):
    (out / f"epoch-{epoch}").touch()
    loss = float("nan") if args.kind == "nan" and epoch == 2 else args.x**2 + 1 / epoch
    try:
        report_to_sweep({"eval_loss": loss, "eval_score": -loss}, epoch * 10 // args.batch_size)
    except SystemExit:
        time.sleep(300 if args.kind == "stubborn" else 0)
        raise
sys.exit(143 if args.kind == "preempted" else 0)
"""


def command(space, trials, *options, flags=(), job="loop.py", out="out"):
    if not Path("loop.py").exists():
        Path("loop.py").write_text(LOOP)
    Path("space.yaml").write_text(space)
    ours = ["--space", "space.yaml", "--trials", str(trials), "--output_dir", out, *options]
    return ["sweep", *ours, job, *flags]


def sweep(*arguments, **options):
    return main(command(*arguments, **options))


def trials(storage="sqlite:///out/study.db"):
    return optuna.load_study(study_name="sweep", storage=storage).trials


def states(*storage):
    return [trial.state.name for trial in trials(*storage)]


def seen(number, out="out"):
    return json.loads(Path(out, f"trial-{number}", "seen.json").read_text())


def best(out="out"):
    return json.loads(Path(out, "best.json").read_text())


@contextmanager
def started(words, env=None, code=None):
    """The command in a process of its own, as a shell would start it."""
    with subprocess.Popen(
        [sys.executable, *(["-c", code] if code else ["-m", "optimum_gaudi_ext"]), *words],
        env=environment(False, env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def held(number, out="out"):
    """The processes of a trial that a `hold-` file keeps running: its own, and an orphan."""
    file = Path(out, f"trial-{number}", "pids")
    wait_until(file.exists)
    return [psutil.Process(int(pid)) for pid in file.read_text().split()]
