"""`doctor` puts no secret on the disk, and `rehearse` loses no input."""

from pathlib import Path

from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.runtime import child


def test_doctor_writes_no_secret_to_its_temporary_folder(monkeypatch):
    def run(command, timeout, env=None):
        outcome = usual(command, timeout, env)
        files = Path(env["TMPDIR"]).rglob("*") if env else ()
        stored.extend(file.read_bytes() for file in files if file.is_file())
        return outcome

    usual, stored = child.run, []
    monkeypatch.setattr(child, "run", run)
    assert main(["doctor", "--hub_token", "hunter2", "--max_steps", "hunter2"]) == 2
    assert b"max_steps" in b"".join(stored)
    assert b"hunter2" not in b"".join(stored)


def test_a_rehearsals_report_does_not_replace_the_data(capsys):
    Path("data.json").write_text('{"text": "mine"}')
    assert main(["rehearse", "--report", "data.json", "train", "--data", "data.json"]) == 2
    assert "no report" in capsys.readouterr().err
    assert Path("data.json").read_text() == '{"text": "mine"}'
