"""The stored study: old ones, shared ones, the dashboard, and passwords."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

import optuna
import psutil
import pytest

from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.integrations import optuna_storage
from tests.support.processes import ROOT, script
from tests.support.sweeps import (
    LOOP,
    best,
    command,
    held,
    seen,
    started,
    states,
    sweep,
    trials,
    wait_until,
)

pytestmark = pytest.mark.compat
SPACE = "x: {low: 1.0, high: 2.0}"
STORED_SPACE = "x: {low: 0.1, high: 9.0, log: true}\nkind: [fine, nan, other]"
SHARED = "sqlite:///shared.db"
IMPATIENT = """
import sys
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.integrations import optuna_storage
optuna_storage.HEARTBEAT_GRACE_SECONDS = 10
sys.exit(main())
"""


@pytest.fixture(
    params=sorted((ROOT / "tests/stored").glob("*/study.sql")), ids=lambda p: p.parent.name
)
def stored(request):
    """A study whose sweep was killed in its last trial."""
    Path("out").mkdir()
    with closing(sqlite3.connect("out/study.db")) as database:
        database.executescript(request.param.read_text())
    return trials()


@pytest.mark.parametrize("left", ["RUNNING", "WAITING", "shared"])
def test_a_study_of_a_past_release_goes_on(stored, left, monkeypatch):
    assert {one.state.name for one in stored} == {"COMPLETE", "PRUNED", "FAIL", "RUNNING"}
    monkeypatch.setattr(optuna_storage, "HEARTBEAT_GRACE_SECONDS", 1)
    if left == "WAITING":  # As Ctrl-C left it.
        with closing(sqlite3.connect("out/study.db")) as database, database:
            database.execute("UPDATE trials SET state = 'WAITING' WHERE state = 'RUNNING'")
    options = ["--storage", "sqlite:///out/study.db"] if left == "shared" else []
    assert sweep(STORED_SPACE, len(stored) + 1, *options) == 0
    assert trials()[: len(stored) - 1] == stored[:-1]
    assert [one.state.is_finished() for one in trials()] == [True] * (len(stored) + 2)
    (retry,) = (one for one in trials() if one.user_attrs.get("retry_of") == stored[-1].number)
    assert retry.params == stored[-1].params
    assert retry.intermediate_values[10] == retry.params["x"] ** 2 + 1
    assert best()["value"] == min(one.value for one in trials() if one.state.name == "COMPLETE")


def test_a_study_of_a_later_release_or_another_program_is_left_alone(stored, capsys):
    study = optuna.load_study(study_name="sweep", storage="sqlite:///out/study.db")
    study.set_user_attr("gaudi_sweep", {**study.user_attrs["gaudi_sweep"], "format": 2})
    assert sweep(STORED_SPACE, 9) == 2
    assert "later release" in capsys.readouterr().err
    optuna.create_study(study_name="sweep", storage=SHARED).optimize(lambda _: 1, n_trials=1)
    assert sweep(SPACE, 9, "--storage", SHARED, out="other") == 2
    assert "not from a sweep" in capsys.readouterr().err


@pytest.mark.long(reason="starts the dashboard's server")
def test_the_dashboard_opens_the_study():
    assert sweep("kind: [fine, nan]", 2) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("optuna-dashboard")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def read_study():
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/api/studies/1") as page:
            return json.load(page)

    with subprocess.Popen([program, "sqlite:///out/study.db", "--port", str(port)]) as server:
        try:
            wait_until(read_study)
            shown = read_study()
        finally:
            server.kill()
    assert [one["state"] for one in shown["trials"]] == ["Complete", "Fail"]
    assert shown["best_trials"][0]["values"] == [0.25]


def test_a_silent_workers_trial_is_taken_over_and_recorded_once(monkeypatch):
    monkeypatch.setattr(optuna_storage, "HEARTBEAT_GRACE_SECONDS", 1)
    Path("hold-trial-0").touch()
    with started(command(SPACE, 1, "--storage", SHARED, out="first")) as first:
        running = held(0, "first")
        Path("hold-trial-0").unlink()
        with closing(sqlite3.connect("shared.db", timeout=60)) as database:
            database.execute("BEGIN EXCLUSIVE")  # So that it isn't stopped within a write.
            first.send_signal(signal.SIGSTOP)
        assert sweep(SPACE, 1, "--storage", SHARED, out="second") == 0
        first.send_signal(signal.SIGCONT)
        output = first.communicate(timeout=120)[0]
        assert (first.returncode, "taken over" in output) == (0, True), output
    assert not running[0].is_running()
    assert states(SHARED) == ["FAIL", "COMPLETE"]
    assert best("first")["output_dir"].endswith("/second/trial-1")


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("--storage postgresql://me:hunter2@/db?host=FOLDER", ""),
        ("--storage postgresql://me@/db?host=FOLDER&password=hunter2", ""),
        ("--storage nodriver://me:a@hunter2@localhost/db", ""),
        ("--storage nodriver://me:hunter2@localhost/db", ""),
        ("--storage me:hunter2@localhost/db", ""),
        ("--storge nodriver://me:hunter2@localhost/db", ""),
        ("--storge=nodriver://me:hunter2@localhost/db", ""),
        ("", "--storage nodriver://me:hunter2@localhost/db"),
    ],
)
@pytest.mark.filterwarnings("ignore:--storage goes to")
def test_no_message_has_the_password(options, flags, capsys):
    options = options.replace("FOLDER", os.getcwd()).split()  # No server has its socket there.
    assert sweep(SPACE, 1, *options, flags=flags.split()) == 2
    output = capsys.readouterr()
    assert "hunter2" not in output.out + output.err


def files_with(text):
    return [path for path in Path().rglob("*") if path.is_file() and text in path.read_bytes()]


def test_a_secret_flag_reaches_only_the_trial(capsys):
    assert sweep(SPACE, 1, flags=["--hub_token=hunter2", "--api-key", "hunter2"]) == 0
    assert files_with(b"hunter2") == [Path("out/trial-0/seen.json")]
    assert '--hub_token "$HF_TOKEN" --api-key "$API_KEY"' in capsys.readouterr().out


def test_a_secret_that_a_trial_prints_is_not_kept(capsys):
    Path("loud.py").write_text("import sys; raise ValueError(f'Error: {sys.argv}')")
    assert sweep(SPACE, 1, job="loud.py", flags=["--wandb_token", "hunter2"]) == 2
    assert "ValueError" in trials()[0].user_attrs["reason"]
    assert files_with(b"hunter2") == []
    assert "hunter2" not in "".join(capsys.readouterr())


def test_a_killed_sweep_leaves_no_secret_in_a_log():
    Path("hold-trial-0").touch()
    job = script(LOOP.replace("out = args", "print(sys.argv)\nout = args"))
    words = command(SPACE, 1, job=job, flags=["--hub_token", "hunter2"])
    with started(words):
        held(0)
    log = Path("out/trial-0.log")
    wait_until(lambda: "'--hub_token', '***'" in log.read_text())
    log.write_text("hunter2")  # As when the machine went down.
    assert main(words) == 0
    assert log.read_text() == "***"


def test_a_study_that_stored_a_secret_goes_on_without_it():
    flags = ["--hub_token", "hunter2", "--kind", "https://hunter2@a.invalid"]
    assert sweep(SPACE, 1, flags=flags) == 0
    study = optuna.load_study(study_name="sweep", storage="sqlite:///out/study.db")
    stored = study.user_attrs["gaudi_sweep"]
    study.set_user_attr("gaudi_sweep", {**stored, "job": [*stored["job"][:-1], flags[-1]]})
    assert sweep(SPACE, 2, flags=flags) == 0
    assert states() == ["COMPLETE"] * 2
    assert "hunter2" not in str(study.user_attrs)


@pytest.mark.usefixtures("_with_plot")
def test_a_metric_with_dollar_signs_is_plotted():
    Path("costly.py").write_text(
        "from optimum_gaudi_ext import report_to_sweep; report_to_sweep({'cost_$_per_$': 1}, 1)"
    )
    options = ["--metric", "cost_$_per_$", "--direction", "minimize"]
    assert sweep("x: ['$_$', b]", 2, *options, job="costly.py") == 0
    assert Path("out/sweep.png").stat().st_size


@pytest.fixture
def postgresql():
    """The URL of a new server, which listens only on a Unix socket."""
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    assert programs, "This test needs `apt-get install postgresql`."
    with tempfile.TemporaryDirectory() as folder:
        user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        Path(folder, "password").write_text("hunter2@%")
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            subprocess.run(
                [programs[-1] / program, "-D", "data", *words], check=True, cwd=folder, user=user
            )

        run("initdb", "--username=me", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "start", "--log=log", "-o", f"-c listen_addresses='' -k {folder}")
        try:
            yield f"postgresql+psycopg://me:hunter2%40%25@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@pytest.mark.long(reason="initialises and starts a PostgreSQL server")
@pytest.mark.parametrize("folders", [("a", "b"), ("a", "a")])
def test_two_workers_share_a_study_on_postgresql_and_one_is_killed(postgresql, folders):
    url = postgresql.replace("+psycopg", "")
    words = [command(SPACE, 8, "--storage", url, out=folder) for folder in folders]
    holds = [Path("hold-trial-0"), Path("hold-trial-1")]
    for hold in holds:
        hold.touch()
    with started(words[0]) as first, started(words[1]) as second:
        wait_until(lambda: len(list(Path().glob("*/trial-*/pids"))) == 2)  # One each.
        for hold in holds:
            hold.unlink()
        first.kill()
        first.wait()
        second.terminate()
        assert second.wait() == 143
        output = first.stdout.read() + second.stdout.read()
    with started(words[0], code=IMPATIENT) as first, started(words[1], code=IMPATIENT) as second:
        outputs = [worker.communicate(timeout=300)[0] for worker in (first, second)]
        assert (first.returncode, second.returncode) == (0, 0), outputs

    assert states(postgresql)[:2] == ["FAIL"] * 2
    # Of two workers that both ask for the last trial, one leaves its own waiting.
    done = [one for one in trials(postgresql)[2:] if one.state.name != "WAITING"]
    assert [one.state.name in ("COMPLETE", "PRUNED") for one in done] == [True] * 8
    assert len({one.params["x"] for one in done}) == 8
    assert all("Trial " in text for text in outputs)
    assert sum(text.count("Trial ") for text in outputs) == 8
    for one in done:
        folder = Path(one.user_attrs["output_dir"]).parent
        assert seen(one.number, folder)["argv"][1] == str(one.params["x"])
    assert best(folders[0])["value"] == best(folders[1])["value"] == min(one.value for one in done)
    study = optuna.load_study(study_name="sweep", storage=postgresql)
    assert "hunter2" not in f"{output}{outputs}{done}{study.user_attrs}"
    assert files_with(b"hunter2") == []
    assert main(command(SPACE, 8, "--storage", url.replace("hunter2", "wrong"), out="c")) == 2


@pytest.mark.long(reason="initialises and starts a PostgreSQL server")
def test_a_worker_that_loses_the_database_stops_its_trial(postgresql):
    Path("hold-trial-0").touch()
    with started(command(SPACE, 1, "--storage", postgresql)) as worker:
        running = held(0)
        folder = Path(postgresql.partition("host=")[2])
        (folder / ".s.PGSQL.5432").rename(folder / "away")  # No new connection can be made.
        server = psutil.Process(int((folder / "data/postmaster.pid").read_text().split()[0]))
        for session in server.children():
            if "[local]" in " ".join(session.cmdline()):
                session.terminate()
        output = worker.communicate(timeout=120)[0]
    assert (worker.returncode, "can't be used" in output) == (2, True), output
    assert "hunter2" not in output
    assert not any(one.is_running() for one in running)


DEFINITION = {"space": {"x": [1]}, "job": ["train"], "metric": "loss", "direction": "minimize"}


def test_a_trial_that_another_worker_has_finished_is_left_as_it_is():
    with optuna_storage.opened_study(SHARED, "sweep", DEFINITION) as study:
        number = study.ask(1).number
        optuna.load_study(study_name="sweep", storage=SHARED).tell(number, 7.0)
        study.report(number, 1, 1.0)
        study.interrupt(number)
        assert not study.tell(number, optuna.trial.TrialState.FAIL, None, "late")
    assert [(one.value, one.intermediate_values) for one in trials(SHARED)] == [(7.0, {})]


def test_two_workers_that_ask_at_once_do_not_both_get_the_last_trial(monkeypatch):
    ask = optuna.Study.ask
    monkeypatch.setattr(optuna.Study, "ask", lambda study: ask(study) and ask(study))
    with optuna_storage.opened_study(SHARED, "sweep", DEFINITION) as study:
        assert study.ask(1) is None
    assert states(SHARED) == ["RUNNING", "WAITING"]
