"""No damage to a stored file silently gives a resumed run other rows or settings."""

import json
import re
import shutil
from pathlib import Path

import pytest

from optimum_gaudi_ext.finetune.job import RUN_FILE
from optimum_gaudi_ext.finetune.output import row_store, run_file
from tests.cli.train_jobs import interrupt, small_job

STORED = Path(__file__).parents[1] / "stored" / "0.2.0" / "train" / "outputs"


def opened(inputs, folder):
    if corpus := row_store.load(inputs, Path(folder)):
        parts = (corpus.rows, corpus.held_out)
        rows = [[part.tokens_of(index).tolist() for index in range(len(part))] for part in parts]
        return rows, corpus.length, corpus.endings, corpus.template
    return None


def released(kind):
    shutil.copytree(STORED / kind, "old")
    file = Path("old/.gaudi-rows")
    head, _, body = file.read_bytes().partition(b"\n")
    return file, json.loads(head), body


def test_a_changed_byte_or_a_cut_anywhere_in_the_rows_is_found():
    _, head, _ = released("full")
    Path("new").mkdir()
    row_store.save(row_store.load(head["inputs"], Path("old")), "inputs", Path("new"), 0)
    assert opened("inputs", "new") == opened(head["inputs"], "old") is not None
    assert opened("others", "new") is None
    shutil.copytree("old/checkpoint-4", "new/checkpoint-4")
    whole = (file := Path("new/.gaudi-rows")).read_bytes()
    for at in {*range(400), *range(400, len(whole), 23), len(whole) - 1}:
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at], whole[at + 1 :]) if at < 400 else (flipped,):
            file.write_bytes(damaged)
            assert opened("inputs", "new") is None, at


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_no_changed_digit_in_a_released_file_gives_other_rows(kind):
    file, head, body = released(kind)
    expected = opened(head["inputs"], "old")
    assert ([*map(len, expected[0])], *expected[1:]) == ([9, 1], 64, [0], None)
    line = json.dumps(head).encode()
    for found in re.finditer(rb"\d", line[: line.index(b'"summary"')]):
        for digits in {*(b"%d" % n for n in range(10)), b"99999999999"} - {found[0]}:
            file.write_bytes(line[: found.start()] + digits + line[found.end() :] + b"\n" + body)
            assert opened(head["inputs"], "old") is None, (found, digits)


def test_a_released_file_with_a_moved_boundary_or_another_template_is_not_believed():
    file, head, body = released("full")
    size = int.from_bytes(body[:4], "little")
    following = int.from_bytes(body[size + 4 : size + 8], "little")
    moved = [(size - 4).to_bytes(4, "little"), body[4:size], (following + 4).to_bytes(4, "little")]
    line = json.dumps(head).encode() + b"\n"
    file.write_bytes(b"".join([line, *moved, body[size : size + 4], body[size + 8 :]]))
    assert opened(head["inputs"], "old") is None

    Path("old/checkpoint-4/chat_template.jinja").write_text("{{ messages[0] }}")
    for digit in "01":
        head["rest"]["template"] = "{{ messages[%s] }}" % digit  # noqa: UP031
        file.write_bytes(json.dumps(head).encode() + b"\n" + body)
        assert bool(opened(head["inputs"], "old")) == (digit == "0")


def test_no_changed_byte_of_the_run_file_gives_another_run():
    interrupt([*small_job(), "--output_dir", "out", "--save_total_limit", "5"], after_step=1)
    whole, expected = (file := Path("out", RUN_FILE)).read_bytes(), run_file.read(Path("out"))
    assert expected["save_total_limit"] == 5
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        found = run_file.read(Path("out"))
        assert not found or found.items() >= expected.items(), at
