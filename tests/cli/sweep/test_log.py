"""No secret reaches a sweep's files, not even for a moment."""

import io
import json
import os
import random
import signal
from pathlib import Path

import pytest

from optimum_gaudi_ext.cli.sweep.log import Log, secrets_of
from optimum_gaudi_ext.planning.secrets import hide_values
from tests.support.processes import script
from tests.support.sweeps import LOOP, command, held, started, sweep, wait_until

SECRETS = ["ZQXJ ZQX'Ж", "ZQZQZQZQ", "QQZ:J@XX"]
PIECES = [
    *SECRETS,
    *("https://me:ZQX@a.invalid", "https://ZQX@a.invalid", "me:ZQX@a.invalid", "Bearer ZQX"),
    *(f"hf_{'ZQXJ' * 5}", "token=ZQX", "a=1,api_key=ZQX", "loss=0.5", "50%|█| [00:01<00:02]"),
    *("hf_home", "Bearer\n", "...", "\udcff", "é"),
]


def test_however_the_output_is_cut_the_log_is_a_start_of_the_clean_one():
    draw = random.Random(0)
    for _ in range(1500):
        pieces = draw.choices(PIECES, k=5)
        text = "".join(piece + draw.choice([" ", "\n", "\r", "' "]) for piece in pieces) + "end"
        printed, clean = os.fsencode(text), os.fsencode(hide_values(text, SECRETS))
        assert b"Z" not in clean
        log, start = Log(file := io.BytesIO(), SECRETS), 0
        while start < len(printed):
            log.write(printed[start : (start := start + draw.choice([1, 1, 2, 7, 50]))])
            assert clean.startswith(file.getvalue()), text
        log.close()
        assert file.getvalue() == clean


@pytest.mark.parametrize("text", ["step 1", "....", "\r 5%|█| 1/20 [00:01<00:19, loss=0.5]", "a: "])
def test_what_can_be_no_secret_is_written_at_once(text):
    Log(file := io.BytesIO(), SECRETS).write(text.encode())
    assert file.getvalue() == text.encode()


def test_a_secret_is_found_in_an_endless_word_and_where_it_was_cut_off():
    log = Log(file := io.BytesIO(), ["hunter2-key"])
    printed = b":" + b".hunter2-key" * 20_000 + b" hunter2-"
    for start in range(0, len(printed), 4099):
        log.write(printed[start : start + 4099])
    assert len(file.getvalue()) > 70_000
    log.close()
    assert file.getvalue() == b":" + b".***" * 20_000 + b" ***"


def test_secrets_are_known_wherever_they_were_given_and_however_they_are_spelt(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:hunter2%40a@db.invalid/runs")
    monkeypatch.setenv("SERVICE_PASSWORD", 'hunter2\\"é')
    Path("job.yaml").write_text("hub_token: hunter2-file")
    flags = ["job.yaml", "--options", '{"api_key": "hunter2-json"}', "--args=a=1,token=hunter2-a"]
    password = os.environ["SERVICE_PASSWORD"]
    printed = f"hunter2@a hunter2-file hunter2-json hunter2-a {password!r} {json.dumps(password)}"
    assert hide_values(printed, secrets_of(flags)) == """*** *** *** *** '***' "***\""""


def leaks():
    return [f for f in Path("out").rglob("*") if f.is_file() and b"hunter" in f.read_bytes()]


@pytest.mark.compat
def test_a_running_trials_log_is_live_and_clean_and_so_is_a_killed_ones():
    Path("hold-trial-0").touch()
    loud = """
for letter in f"{sys.argv} {os.environ['WANDB_API_KEY']} so far":
    os.write(2, letter.encode())
    time.sleep(0.001)
report_to_sweep({args.hub_token: 1}, 0)
"""
    job = script(LOOP.replace('(out / "seen.json")', f"{loud}# "))
    flags = ["--hub_token", "hunter2-hub", "--kind", '{"password": "hunter2-json"}']
    words = command("x: [1]", 1, job=job, flags=flags)
    with started(words, {"WANDB_API_KEY": "hunter2-variable"}) as process:
        left = held(0)
        wait_until(lambda: Path("out/trial-0.log").read_text().endswith("*** so far"))
        assert leaks() == []
        for one in (process, left[0].parent(), left[1]):  # No process gets to clean up.
            one.send_signal(signal.SIGKILL)
    assert leaks() == []


@pytest.mark.compat
def test_an_orphan_that_keeps_printing_does_not_hold_up_the_sweep():
    orphan = 'subprocess.Popen(["yes"], start_new_session=True)\nout = args'
    job = script(LOOP.replace("out = args", orphan).replace("sys.exit(143", "print('end'); (0"))
    assert sweep("x: [1]", 1, job=job) == 0
    assert b"end" in Path("out/trial-0.log").read_bytes()


@pytest.mark.compat
def test_a_folder_with_a_new_trials_name_is_not_deleted():
    assert sweep("x: {low: 1.0, high: 2.0}", 1) == 0
    Path("out/trial-1").mkdir()
    Path("out/trial-1/model").write_text("mine")
    assert sweep("x: {low: 1.0, high: 2.0}", 2) == 0
    assert Path("out/trial-1.old-1/model").read_text() == "mine"
