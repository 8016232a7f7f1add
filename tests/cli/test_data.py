import json
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli import blocks
from optimum_gaudi_ext.cli.documents import python_manual, read_documents
from tests.support import tiny

RECORDS = ["café\u2028one", "two\nlines"]
JSON_LINES = "\n\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in RECORDS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "café\n\n  two\n", ["café\n\n  two\n"]),
        ("a.JSONL", JSON_LINES, RECORDS),
        ("no_suffix", JSON_LINES, RECORDS),
    ],
    ids=["text", "jsonl", "unnamed jsonl"],
)
def test_a_file_reads_the_same_however_it_was_saved(name, content, documents, encoding, line_end):
    Path(name).write_bytes(content.replace("\n", line_end).encode(encoding))
    assert read_documents(name) == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"one\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "NUL"),
        ("a.csv", b"text\none", "plain text, or JSON Lines"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: .*'body'"),
        ("a.jsonl", b'{"text": null}', "line 1: .*this has null there"),
        ("a.txt", b'{"text": "a",}', "line 1: not valid JSON"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.json", b'[{"text": "a"}]', "line 1: .*no object"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(GaudiError, match=f"{name}.*{message}"):
        read_documents(name)


def test_the_manual_repeats_no_paragraph():
    paragraphs = [part for topic in python_manual() for part in topic.split("\n\n") if part]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_blocks_hold_the_documents_in_order_with_the_last_tenth_held_out(monkeypatch):
    monkeypatch.setattr(blocks, "_PIECE_CHARACTERS", 5)
    tokenizer, documents = tiny.byte_tokenizer(), ["a few short words"] * 10 + ["end"]
    train, held_out = blocks.pack(documents, tokenizer, 9)
    assert (len(train), len(held_out)) == (18, 2)
    text = "".join(tokenizer.decode(row["input_ids"]) for row in [*train, *held_out])
    assert text == "a few short words<end>" * 10
