"""Compressed data, and files that are no text."""

import gzip
import importlib
import io
import json
import os
import pickle
import random
import sys
import tarfile
import threading
import zipfile

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.data.files.archives import LIBRARIES
from optimum_gaudi_ext.finetune.data.files.decoding import BLOCK, MAX_RECORD, fragments
from optimum_gaudi_ext.finetune.flags_file import read_flags
from tests.finetune.test_data import JSON_LINES, OBJECTS, TEXTS, read, with_header, write

EACH_KIND = pytest.mark.parametrize("end", [".gz", ".bz2", ".xz", ".zst"])


def packed(end, content):
    content = content.encode() if isinstance(content, str) else content
    return importlib.import_module(LIBRARIES[end]).compress(content)


@EACH_KIND
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", JSON_LINES, TEXTS),
        ("a", JSON_LINES, TEXTS),
        ("a.json", json.dumps({"data": OBJECTS}), TEXTS),
        ("a.csv", "text\none,\ttwo", ["one,\ttwo"]),
        ("a.tsv", with_header(["id", "text"], delimiter="\t"), TEXTS),
        ("a.txt", "café\r\nnoir".encode("utf-16"), ["café\nnoir"]),
    ],
    ids=range(6),
)
def test_an_archive_reads_as_what_it_holds(name, content, expected, end):
    in_two_streams = packed(end, content[:7]) + packed(end, content[7:])  # As `cat` joins them.
    assert read(write(name + end, in_two_streams)) == expected
    assert read(write((name + end).upper(), packed(end, content))) == expected


def test_folders_and_patterns_take_archives_but_no_copy_of_an_unpacked_file(capsys):
    for name in ("a.txt.GZ", "b.txt.xz", "c.txt.gz", "README.md.gz", "logo.svg.gz"):
        write(f"folder/{name}", packed(f".{name[-2:].lower()}", name))
    write("folder/c.txt", "c.txt")
    assert read("folder") == read("folder/?.*") == ["a.txt.GZ", "b.txt.xz", "c.txt"]
    assert read("folder/c.txt", "folder/c.txt.gz") == ["c.txt", "c.txt.gz"]
    assert main(["train", "--preview", "--data", "folder"]) == 0
    assert "c.txt.gz is left out, as a copy of c.txt" in capsys.readouterr().out


def test_an_archive_can_come_through_a_pipe():
    os.mkfifo("a.jsonl.gz")
    content = packed(".gz", JSON_LINES)
    threading.Thread(target=write, args=("a.jsonl.gz", content), daemon=True).start()
    assert read("a.jsonl.gz") == TEXTS


@EACH_KIND
def test_damage_anywhere_is_named_as_damage(end):
    numbers = random.Random(0)
    texts = [str(numbers.random()) for _ in range(4000)]
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    whole = packed(end, content)
    if end == ".zst":  # Its command adds the checksum, and its library only if asked.
        zstd = importlib.import_module(LIBRARIES[end])
        whole = zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1})
    places = [0, *range(20, len(whole), len(whole) // 10), len(whole) - 2]
    flipped = [whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :] for at in places]
    for broken in (content, *flipped, *(whole[:at] for at in places[1:])):
        with pytest.raises(GaudiError, match=f"a.jsonl{end} can't be unpacked, as it is cut short"):
            read(write(f"a.jsonl{end}", broken))


@EACH_KIND
def test_the_limit_of_a_record_is_on_what_is_unpacked(end):
    content = packed(end, '{"text": "a"}\n{"text": "') + packed(end, "a" * 100_000) * 101
    with pytest.raises(GaudiError, match=f"line 2: .*limit of {MAX_RECORD:,} characters"):
        read(write(f"a.jsonl{end}", content))


def test_what_is_not_unpacked_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, LIBRARIES[".zst"], None)
    for name, message in [
        ("a.jsonl.zst", r"needs \w+\.zstd"),
        ("a.tar.gz", "Unpack it"),
        ("a.parquet.gz", "name it a.parquet"),
    ]:
        with pytest.raises(GaudiError, match=message):
            read(write(name, packed(".gz", "a")))
    with pytest.raises(GaudiError, match=r"no text, but .*application/gzip"):
        read(write("twice.txt.gz", gzip.compress(gzip.compress(b"a"))))
    with pytest.raises(GaudiError, match="no such file"):
        read("ann/notes.jsonl.gz")


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def workbook(file):
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("[Content_Types].xml", "_rels/.rels", "xl/workbook.xml"):
            archive.writestr(name, "<a/>")


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))


TABLE, IMAGE = pyarrow.table({"text": ["a"]}), Image.new("RGB", (9, 9))
BINARY = [
    ("png", saved(lambda file: IMAGE.save(file, "png"))),
    ("jpeg", saved(lambda file: IMAGE.save(file, "jpeg"))),
    ("pdf", b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n%%EOF\n"),
    ("xlsx", saved(workbook)),
    ("tar", saved(tar)),
    *((end, packed(end, JSON_LINES)) for end in LIBRARIES),
    ("Parquet", saved(lambda file: pyarrow.parquet.write_table(TABLE, file))),
    ("binary data", saved(lambda file: pyarrow.feather.write_feather(TABLE, file))),
    ("binary data", saved(lambda file: np.save(file, np.arange(9)))),
    ("binary data", pickle.dumps(OBJECTS)),
    ("binary data", random.Random(0).randbytes(3 * BLOCK)),
]


@pytest.mark.parametrize(("kind", "content"), BINARY, ids=[kind for kind, _ in BINARY])
@pytest.mark.parametrize("encoding", [None, "latin-1", "utf-16-le"])
def test_a_file_that_is_no_text_is_named_for_what_it_is(kind, content, encoding, tmp_path):
    readers = [
        *(
            (name, lambda path: read(str(path), encoding=encoding))
            for name in ("a.jsonl", "a.csv", "a")
        ),
        ("flags.yaml", lambda path: read_flags(path, encoding)),
        ("template.jinja", lambda path: list(fragments(path, encoding))),
    ]
    for name, reader in readers:
        with pytest.raises(GaudiError) as caught:
            reader(write(tmp_path / name, content))
        cause = str(caught.value).removeprefix(str(tmp_path / name)).split(". ")[0]
        assert kind in cause
        assert "--encoding" not in str(caught.value)


@pytest.mark.parametrize("text", ["BMW für alle", "MZ ist süß", "ID3 à la", "PAR1 é", "GIF89a é"])
def test_text_that_opens_like_another_format_is_still_text(text):
    for encoding in ("utf-8", "cp1252", "utf-16-le", "utf-32-be"):
        assert read(write("a.txt", text.encode(encoding)), encoding=encoding) == [text]
    for encoding in ("cp1252", "utf-16-le", "utf-32-be"):
        with pytest.raises(GaudiError, match="pass --encoding"):
            read(write("a.txt", text.encode(encoding)))


@pytest.mark.parametrize("shift", range(6))
def test_the_edge_of_a_block_changes_nothing(shift):
    opening = "a" * (BLOCK - shift)
    content = f"{opening}\r\n\ufeff€\r\nb".encode()
    assert read(write("a.txt", content)) == [f"{opening}\n€\nb"]
    assert read(write("a.csv", b"text\n" + content[5:])) == [opening[5:], "€", "b"]
