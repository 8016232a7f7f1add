import json
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli.flags import parse

YAML = """\
# café
data: [a.csv, my notes.txt]
learning-rate: 1e-5
max_steps: "10"
save_strategy: no
run_name: 007
bf16: yes
eval_data: null
lr_scheduler_kwargs: {min_lr: 1e-6}
"""
VALUES = {
    "data": ["a.csv", "my notes.txt"],
    "learning_rate": 1e-5,
    "max_steps": 10,
    "save_strategy": "no",
    "run_name": "007",
    "bf16": True,
    "lr_scheduler_kwargs": {"min_lr": 1e-6},
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [("a.YML", YAML), ("a.json", json.dumps(VALUES))])
def test_a_file_gives_what_flags_give_and_later_flags_win(name, text, encoding):
    Path(name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    given = parse([name, "--max_steps", "3"]).job.flags
    given["lr_scheduler_kwargs"] = json.loads(given["lr_scheduler_kwargs"])
    assert given == {**VALUES, "data": tuple(VALUES["data"]), "max_steps": 3, "sample_length": 100}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\nmax_stepz: 2", "line 2, max_stepz: unrecognized"),
        ("a.yaml", "max_steps: many", "line 1, max_steps: .*invalid int"),
        ("a.yaml", "seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("a.yaml", "seed: 1\ndata:", "line 2: a value is missing"),
        ("a.yaml", "seed: 1\n\tdata: a", "line 2: not valid YAML"),
        ("a.yaml", "", "is no file of flags"),
        ("a.json", '{"seed": 1,\n"sed": 2}', "line 2, sed: unrecognized"),
        ("a.json", '{"seed": 1, "seed": 2}', "seed is given twice"),
        ("a.json", '{"seed": 1,}', "line 1: not valid JSON"),
        ("a.json", '[{"text": "a"}]', "pass --data"),
    ],
)
def test_a_mistake_is_named_with_its_line(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(GaudiError, match=f"{name}.*{message}"):
        parse([name])


def test_a_file_in_a_code_page_needs_its_name():
    Path("a.yaml").write_bytes("text_column: treść".encode("cp1250"))
    with pytest.raises(GaudiError, match=r"a\.yaml, line 1: this is not UTF-8.*--encoding"):
        parse(["a.yaml"])
    assert parse(["a.yaml", "--encoding", "cp1250"]).job.text_column == "treść"


def test_repeated_data_adds_up_and_replaces_the_files():
    Path("a.yaml").write_text("data: [old.txt]\neval_data: [e.txt, f.txt]")
    job = parse(["a.yaml", "--data", "a", "b", "--data=c"]).job
    assert job.data == ("a", "b", "c")
    assert job.eval_data == ("e.txt", "f.txt")
