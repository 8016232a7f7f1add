"""From files to records."""

import csv
import io
import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.files import json_file
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD
from optimum_gaudi_ext.finetune.data.files.file_format import DataFile
from optimum_gaudi_ext.finetune.data.reading import Data, python_manual
from optimum_gaudi_ext.finetune.data.records.cells import parsed
from optimum_gaudi_ext.finetune.data.records.kinds import Pair, Text
from tests.support.processes import python

TEXTS = ["café, “one”; €", 'two\nlines and a "quote"', "007", "NA", "null", " spaced "]
OBJECTS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSON_LINES = "\n\n".join(json.dumps(one, ensure_ascii=False) for one in OBJECTS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
UNLEARNT = [CHAT[0], {**CHAT[1], "weight": 0}]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def table(records, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(records)
    return text.getvalue()


def with_header(header, **dialect):
    return table([header, *enumerate(TEXTS)], **dialect)


def plain(record):
    if isinstance(record, Text):
        return "".join(record.parts)
    if isinstance(record, Pair):
        return record.prompt, record.completion
    return record.messages, record.replies


def read(*names, encoding=None, **columns):
    return [plain(record) for record in Data(names, Columns(**columns), None, encoding)]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "café\n\n  two\n", ["café\n\n  two\n"]),
        ("a.JSONL", JSON_LINES, TEXTS),
        ("no_suffix", JSON_LINES, TEXTS),
        ("a.jsonl", JSON_LINES.replace('"text"', '" Text"'), TEXTS),
        ("a.json", JSON_LINES, TEXTS),
        ("a.json", json.dumps(OBJECTS, ensure_ascii=False), TEXTS),
        ("a.jsonl", json.dumps(OBJECTS, indent=2), TEXTS),
        ("a.json", json.dumps({"data": OBJECTS}, indent=2), TEXTS),
        ("a.json", json.dumps({"meta": {"data": [1]}, "data": OBJECTS, "version": 2}), TEXTS),
        ("a.json", '{"text": "one", "data": [{}]}\n{"text": "two"}', ["one", "two"]),
        ("a.txt", "Ein „Spaß“\nFuß…\n«\xa0café\xa0»", ["Ein „Spaß“\nFuß…\n«\xa0café\xa0»"]),
        ("a.txt", with_header(["id", "text"], delimiter="\t"), TEXTS),
        ("a.txt", "Text, and more\nof it", ["Text, and more\nof it"]),
        ("a.csv", with_header(["id", "text"]), TEXTS),
        ("a.csv", "Text\n\n" + with_header(["id", "text"]), TEXTS),
        ("a.csv", "Exported,2024-05-01\n" + with_header(["id", "text"]), TEXTS),
        ("a.csv", "Author,Ann\n\n" + with_header(["id", "text"]), TEXTS),
        ("a.csv", "Tickets, May\nlabel,text\ngood,one", ["one"]),
        ("a.csv", "text\nText, and more\nHello, you", ["Text, and more", "Hello, you"]),
        ("a.txt", "A title\n\t\n" + with_header(["id", "text"], delimiter="\t"), TEXTS),
        ("a.txt", "\t\n" + with_header(["id", "text"], delimiter="\t"), TEXTS),
        ("a.txt", "\t\tMESSAGES\nof a day", ["\t\tMESSAGES\nof a day"]),
        ("a.txt", "Der Spaß… ja\nschön", ["Der Spaß… ja\nschön"]),
        ("a.json", '{"id": 1, "data": [], "text": "one"}\n{"text": "two"}', ["one", "two"]),
        ("a.json", '{"prompt": "p", "data": [{"n": 1}], "completion": "c"}', [("p", "c")]),
        ("a.json", json.dumps({"data": OBJECTS, "messages": []}), TEXTS),
        *((f"a.{end}", "\ttext\n0\tone\n1\ttwo", ["one", "two"]) for end in ("txt", "tsv", "csv")),
        ("a.txt", "text\t\none\t\ntwo\t", ["one", "two"]),
        ("a.csv", "Text\n\n,text\n0,one", ["one"]),
        ("a.csv", "Text\n\nticket id, text\n1, one", ["one"]),
        ("a.csv", "Of 10,000 reviews\ntext,label\none,1\ntwo,0", ["one", "two"]),
        ("a.csv", "Tickets,,May\n,,\nTicket,Kind,Text\nT-1,bug,one", ["one"]),
        ("a.csv", "Reviews,\nExported:,2024-05-01\nlabel,text\ngood,one", ["one"]),
        ("a.txt", "So „süß“, ja\nÉ… Ø\xa020\nSÅ…", ["So „süß“, ja\nÉ… Ø\xa020\nSÅ…"]),
        ("a.csv", "Author,Ann\nprompt,completion\np,c", [("p", "c")]),
        ("a.csv", with_header(["", "TEXT "], delimiter=";", quoting=csv.QUOTE_ALL), TEXTS),
        ("a.tsv", with_header(["id", "text"], delimiter="\t"), TEXTS),
        ("a.csv", "sep=;\n" + with_header(["id", "text"], delimiter=";"), TEXTS),
        ("a.csv", f"Our notes,\n,\n{with_header(['id', 'text'])}\n,\n  \n", TEXTS),
        ("a.csv", "A title, with, commas\n\n" + table([["text"], *zip(TEXTS)]), TEXTS),
        ("a.csv", 'id, text\n1, one\n2, "two, three"\n', ["one", "two, three"]),
        ("a.csv", "text\none, two\nthree; four", ["one, two", "three; four"]),
        ("a.csv", "text,id,\none,1,\ntext,id,\ntwo,2", ["one", "two"]),
        ("a.tsv", 'id\ttext\n1\t"Oh," she said\n2\ttwo\n', ['"Oh," she said', "two"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_reads_the_same_however_it_was_saved(name, content, expected):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
        for line_end in ("\n", "\r\n", "\r"):
            write(name, content.replace("\n", line_end).encode(encoding))
            named = encoding if encoding in ("utf-16-be", "cp1252") else None
            assert read(name, encoding=named) == expected, (encoding, line_end)


def test_a_code_page_is_never_guessed(capsys):
    text = "Dzień dobry, proszę pani."
    command = ["train", "--preview", "--data", write("a.txt", text.encode("cp1250"))]
    assert main(command) == 2
    assert "--encoding" in capsys.readouterr().err
    assert main([*command, "--encoding", "base64"]) == 2
    assert main([*command, write("b.txt", text.encode("utf-16")), "--encoding", "cp1250"]) == 0
    assert capsys.readouterr().out.count(text) == 2


_LEAVES = st.text() | st.text("\\'\"x5c,)] ") | st.integers() | st.booleans() | st.none()


@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.text(), _LEAVES | st.lists(_LEAVES, max_size=3), max_size=3)))
def test_what_python_prints_is_read_back(value):
    assert parsed("here", "messages", repr(value)) == value


def test_a_cell_in_pythons_spelling_takes_memory_in_proportion():
    cell = repr(CHAT * 5000)
    tracemalloc.start()
    assert parsed("here", "messages", cell) == CHAT * 5000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * len(cell)


def test_the_preview_shows_a_replys_reasoning_and_calls(capsys):
    reply = {"role": "assistant", "thinking": "Hm.", "tool_calls": [{"name": "go"}]}
    write("a.jsonl", json.dumps({"messages": [CHAT[0], reply]}))
    assert main(["train", "--preview", "--data", "a.jsonl"]) == 0
    assert r'assistant (learnt): "Hm.\n{\"name\": \"go\"' in capsys.readouterr().out


def test_parquet_gives_no_call_the_arguments_of_another():
    calls = [{"name": "go", "arguments": {name: 1}} for name in ("up", "down")]
    records = [
        {"messages": [CHAT[0], {"role": "assistant", "tool_calls": [call]}]} for call in calls
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert [chat[1]["tool_calls"][0]["function"] for chat, _ in read("a.parquet")] == calls


def test_an_instruction_is_not_learnt_without_its_input():
    record = {"instruction": "Translate", "input": "", "output": "cat"}
    columns = {"prompt": "instruction", "completion": "output"}
    assert read(write("a.jsonl", json.dumps(record)), **columns) == [("Translate", "cat")]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([record | {"input": "chat"}]), "a.parquet"
    )
    with pytest.raises(GaudiError, match=r"record 1: .* without the text in 'input'"):
        read("a.parquet", **columns)


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.text(',;\t"\n\\ a{]é\u2028\x0c', min_size=1).filter(str.strip), min_size=1))
def test_what_the_standard_library_writes_is_read_back(texts):
    records = [{"n": -1.5e-7, "text": text, "ok": True} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_file, "_READ_AHEAD", 1)
        # A character at a time, so it is cut at every place.
        parts = iter(json.dumps({"version": 12.5, "data": records}))
        found = json_file.JSON.read(DataFile(Path("a.json"), parts, Columns(), lambda _: None))
        assert [record for _, record in found] == records
    for separator in ",;\t":
        content = table([("text", "id"), *((text, 1) for text in texts)], delimiter=separator)
        assert read(write("a.csv", content)) == texts


def test_numbers_are_learnt_as_they_were_written():
    lines = "".join(f'{{"prompt": "p", "completion": {it}}}\n' for it in ("1.50", "7", "true"))
    assert read(write("a.jsonl", lines)) == [("p", "1.50"), ("p", "7"), ("p", "true")]
    array = '[{"text": 1e-07}, {"text": NaN}, {"text": 0.0000001}]'  # NaN is an empty cell.
    assert read(write("a.json", array)) == ["1e-07", "0.0000001"]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"Prompt": "p", "completion": "c"}, {}, ("p", "c")),
        ({"My question": "p", "completion": "c"}, {"prompt": "my_question"}, ("p", "c")),
        ({"text": "t", "body": "b"}, {"text": "body"}, "b"),
        ({"text": "t", "prompt": "p", "completion": "c"}, {}, "t"),
        ({"text": "t", "messages": CHAT}, {"messages": "messages"}, (CHAT, [1])),
        ({"prompt": "p", "messages": CHAT}, {}, (CHAT, [1])),
        ({"messages": json.dumps(CHAT)}, {}, (CHAT, [1])),
        ({"messages": repr(CHAT)}, {}, (CHAT, [1])),
        ({"prompt": [*CHAT, CHAT[0]], "completion": CHAT[1:]}, {}, (CHAT * 2, [3])),
        ({"prompt": repr(CHAT[:1]), "completion": json.dumps(CHAT[1:])}, {}, (CHAT, [1])),
        *(
            ({"messages": [CHAT[0], {**CHAT[1], "weight": no}, *CHAT]}, {}, (UNLEARNT + CHAT, [3]))
            for no in (0, "0", 0.0, False, " False")
        ),
        (
            {"system": "Be brief", "messages": CHAT},
            {},
            ([{"role": "system", "content": "Be brief"}, *CHAT], [2]),
        ),
        (
            {"talk": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            {"messages": "talk"},
            (CHAT, [1]),
        ),
    ],
)
def test_each_kind_of_record_in_json_and_parquet(record, columns, expected):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record] * 70), "a.parquet")
    assert read(write("a.jsonl", json.dumps(record)), "a.parquet", **columns) == [expected] * 71


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "é\n".encode() + b"caf\xe9", "line 2: this is not UTF-8.*--encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: .*NUL.*--encoding"),
        ("a.txt", b"line\n" * 9999 + b"caf\xe9", "line 10000: this is not UTF-8"),
        *((f"a.{end}", POINTER, "Git LFS pointer") for end in ("txt", "jsonl", "csv", "parquet")),
        ("a.txt", b"/annex/objects/SHA256E-s9--4d7a.txt\n", "git-annex pointer"),
        ("a.jsonl", json.dumps({"messages": [{**CHAT[1], "weight": 0.5}]}), "weight must be 1"),
        ("a.csv", "messages\n[{'role': open('a')}]", "line 2: 'messages' must hold a list"),
        ("a.txt", "one\nЖизнь".encode("cp1251"), "line 2: this is not UTF-8"),
        ("a.txt", "こんにちは".encode("cp932"), "line 1: this is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: this is not UTF-16"),
        ("a.txt", b"some\nthing\0", "line 2: .*NUL"),
        ("a.xlsx", b"PK", "must be plain text, JSON Lines"),
        ("a.parquet", b"text\none", "can't be read as Parquet"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": "a"\n{"text": "b"}', "line 1: not valid JSON .*line 2"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}\n', "line 3: .*the end of the file"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a"}', "line 2: .*'body'.*--text_column"),
        ("a.jsonl", b'{"text": null}', "holds no text. 1 record skipped"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: 'text' must hold text"),
        ("a.jsonl", b'{"messages": ["a"]}', "line 1: .*one message is 'a'"),
        ("a.txt", b'{"text": "a",}', "line 1: not valid JSON"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.json", b'{"data": [{"body": "a"}]}', "line 1: .*'body'.*--text_column"),
        ("a.json", b'["a"]', "line 1: a record is an object"),
        ("a.json", b'{"text": ' + b"[" * 100_000, "line 1: not valid JSON"),
        ("a.csv", b"Title\nid;body\n1;one", r"line 2: .*\['id', 'body'\]"),
        ("a.csv", b"kind,body\ntext,one\ntext,two", r"line 1: .*\['kind', 'body'\]"),
        ("a.csv", b"Author,Ann\nlabel,text\ngood,one", "line 1: .*If line 2 is the header"),
        ("a.csv", b",type,body\n0,text,Hi\n1,text,you", "line 1: .*'type', 'body'"),
        ("a.csv", b"from,type\nAnn,text\n447,text\nBo,text", "line 1: .*'from', 'type'"),
        ("a.csv", b"id, type, body\n1,text,Hi\n2,text,you", "line 1: .*'type', 'body'"),
        ("a.json", b'{"data": [{"text": "a"}], "text": "b"}', "too"),
        ("a.json", b'{"text": "b", "data": [{"text": "a"}]}', "too"),
        ("a.csv", b"from, type\nAnn,text\nBo,text", "line 1: .*'from', 'type'"),
        ("a.csv", b"#,type,body\n1,text,Hi\n2,text,you", "line 1: .*'type', 'body'"),
        ("a.csv", b"type,Who said it?\r\r\ntext,Ann\r\r\n", "line 1: .*'type', 'Who"),
        ("a.csv", b'type,body,note\nimage,"a\n\nb",\ntext,Hi,', "line 1: .*'type', 'body'"),
        (
            "a.json",
            b'{"data": [\n' + b'{"text": "a"},\n' * 9999 + b'{"text": "a"}], "text": "b"}',
            "too",
        ),
        ("a.csv", b"Text,TEXT\none,two", "line 1: .*could each be the text"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,one, two', "line 4: .*2 columns, but this record has 3"),
        ("a.csv", b"text,id\none\ntwo,2", "line 2: .*2 columns, but this record has 1"),
        ("a.csv", b'id,text\n1,one\n2,"two\n3,three\n', "line 3: a quote is not closed"),
        ("a.tsv", b'id\ttext\n1\t"one', "line 2: a quote is not closed"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    with pytest.raises(GaudiError, match=f"{name}.*{message}"):
        read(write(name, content))


@pytest.mark.parametrize(
    ("name", "opening", "filler"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "', b"word "),
        ("a.csv", b"text\n", b"word "),
        ("a.csv", b'text\n"', b"word " * 99 + b"\n"),
    ],
    ids=["json", "line", "open quote"],
)
def test_an_endless_record_is_refused_soon_after_the_limit(name, opening, filler):
    written = []

    def pour():
        with open(name, "wb", buffering=0) as pipe, pytest.raises(BrokenPipeError):  # noqa: PT012
            pipe.write(opening)
            while sum(written) < 5 * MAX_RECORD:
                written.append(pipe.write(filler * (100_000 // len(filler))))

    os.mkfifo(name)
    (writer := threading.Thread(target=pour, daemon=True)).start()
    with pytest.raises(GaudiError, match=f"{name}, line 2: .*limit of 10,000,000 characters"):
        read(name)
    assert MAX_RECORD / 2 < sum(written) < 2 * MAX_RECORD
    writer.join(1)


def test_a_folder_is_read_in_order_without_its_clutter_and_its_evaluation_data():
    for name in ("b.txt", "a/z.txt", "README.md", ".git/x.txt", "logo.png", "test.txt"):
        write(f"folder/{name}", name)
    for name in (".gaudi-run.json", "config.json"):
        write(f"folder/outputs/model/{name}", "{}")
    data = Data(["folder"], Columns(), without=Data(["folder/test.txt"], Columns()))
    assert [plain(record) for record in data] == ["a/z.txt", "b.txt"]
    assert "README.md, logo.png" in data.summary("")
    assert "test.txt is read with the rest" in Data(["folder"], Columns()).summary("")
    assert read("folder/*.txt") == ["b.txt", "test.txt"]


@pytest.mark.parametrize(
    ("flags", "records", "remark"),
    [
        ("--data a.jsonl ./a.jsonl", 1, "a.jsonl is named more than once"),
        ("--data a.jsonl b.txt --eval_data b.txt", 1, "b.txt is in --eval_data"),
        ("--data a.jsonl --eval_data a.jsonl", 1, "not a held-out one"),
        ("--data a.jsonl --data=b.txt", 2, "in 2 files"),
        ("--data a.parquet --encoding cp1250", 1, "--encoding has no effect"),
        ("--data a.jsonl", 1, "Columns not used: 'input'."),
        ("--data a.parquet", 1, "Columns not used: 'input'."),
        ("--data a.json", 1, "Left out of a.json: 'version', 'test'."),
        ("--data b.txt", 1, "If it is a table, name it .csv"),
        ("--data c.txt", 1, "If it is a table, name it .csv"),
        ("--data a.tsv", 2, "a.tsv, line 2: quotes make one record of 2 lines"),
        ("--data joined.csv", 2, "repeats its header"),
        ("--data folder", 1, "folder/__2020__/a.txt"),
    ],
)
def test_nothing_is_doubled_or_left_out_in_silence(flags, records, remark, capsys):
    record = {"prompt": "p", "input": "i", "completion": "c"}
    write("a.jsonl", json.dumps(record))
    write("a.json", json.dumps({"version": 1, "data": [record], "test": [record]}))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    write("b.txt", "id,text\n1,one")
    write("c.txt", "Some\nprose\nid\ttext\n1\tone")
    write("a.tsv", 'id\ttext\n1\t"Oh\n2\tsize 3"\n3\t"a\n\tb"')
    write("joined.csv", "id,text\n1,one\n".encode("utf-8-sig") * 2)
    write("folder/__2020__/a.txt", "one")
    assert main(["train", "--preview", *flags.split()]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith(f"Data: {records} record")
    assert remark in shown
    assert shown.count("quotes make") <= 1


def test_a_closed_pipe_ends_the_preview_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "optimum_gaudi_ext", "train", "--preview"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_data_set_is_loaded_by_its_name_configuration_and_split(monkeypatch):
    """The real library reads a folder that is laid out as a data set of the Hub is."""
    import datasets

    write("hub/ann/notes/en/check.jsonl", JSON_LINES)
    write("hub/ann/notes/en/train.jsonl", '{"id": 1, "text": "other"}')
    splits = [{"split": name, "path": f"en/{name}.jsonl"} for name in ("train", "check")]
    card = {"configs": [{"config_name": "en", "data_files": splits}]}
    write("hub/ann/notes/README.md", f"---\n{json.dumps(card)}\n---\n")
    load = datasets.load_dataset

    def from_folder(name, *positional, **keywords):
        return load(os.path.abspath(f"hub/{name}"), *positional, cache_dir="cache", **keywords)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert read("ann/notes") == ["other"]
    assert read("ann/notes:en:check") == TEXTS
    with pytest.raises(GaudiError, match=r"(?s)can't be loaded from the Hub: .*'fr'.*:CONFIG:"):
        read("ann/notes:fr")
    for mistyped in ("hub/missing", "ann/notes.csv", "notes"):
        with pytest.raises(GaudiError, match="no such file or folder"):
            read(mistyped)


def test_only_parquet_and_the_hub_need_the_extra(monkeypatch):
    for library in ("datasets", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, library, None)
    for name in (write("a.parquet", ""), "ann/notes"):
        with pytest.raises(GaudiError, match="pip install datasets"):
            read(name)


def test_the_preview_counts_and_shows(capsys):
    write("a.csv", "Report\nQ;A;id\ncafé;007;1\nempty;;2\n".encode("cp1252") + b"q;a;3\n" * 4)
    flags = "train --preview --data a.csv --prompt_column q --completion_column a"
    assert main([*flags.split(), "--max_steps", "3", "--encoding", "Windows-1252"]) == 0
    shown = capsys.readouterr().out
    assert "5 records in a.csv, from the columns 'Q' (prompt) and 'A' (completion)." in shown
    assert "Left out above it: 'Report'" in shown
    assert (
        "1 record skipped, as empty, marked off or with no reply to learn (first: a.csv, line 4)"
        in shown
    )
    assert 'Record 1 (a.csv, line 3)\n  prompt: "café"\n  completion (learnt): "007"' in shown
    assert "Record 4" not in shown
    assert os.listdir() == ["a.csv"]


def test_the_preview_imports_no_heavy_library_and_suits_any_terminal():
    write("a.csv", with_header(["id", "text"]))
    command = ["-X", "importtime", "-m", "optimum_gaudi_ext", "train", "--preview", "--data"]
    result = python(*command, "a.csv", env={"PYTHONIOENCODING": "ascii"})
    assert r"caf\xe9" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "csv" in imported
    assert not imported & {"torch", "transformers", "datasets", "pyarrow"}


def test_the_manual_repeats_no_paragraph():
    paragraphs = [part for topic in python_manual() for part in topic.split("\n\n") if part]
    assert len(paragraphs) == len(set(paragraphs)) > 1000
