"""Whatever a file holds, it is read or refused for that, with little memory and work.

Each runs under a cap on memory. The work is a count of Python's calls.
"""

import bz2
import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD
from optimum_gaudi_ext.finetune.flags_file import read_flags
from tests.finetune.test_data import CHAT, read, write
from tests.support import tiny
from tests.support.processes import python

TOO_LONG, TOO_PACKED = "limit of 10,000,000 characters", "too large once unpacked"
TOO_WIDE, TOO_MANY = "limit of 20,000 columns", "limit of 1,000,000 values"
CAPPED = """
import resource, sys
resource.setrlimit(getattr(resource, sys.argv[1]), (int(sys.argv[2]),) * 2)
from optimum_gaudi_ext.cli.main import main
status = main(sys.argv[3:])
(peak,) = (line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(status, int(peak.split()[1]) // 1000)
"""


def equal(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def parquet(columns, **options):
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False} | options
    pyarrow.parquet.write_table(pa.table(columns), "a.parquet", **options)
    return "a.parquet"


def long_values(size=MAX_RECORD):
    return equal("a" * size, 64)


def chat_of(contents):
    fields = [equal("user", len(contents)), contents]
    return one_list(pa.StructArray.from_arrays(fields, ["role", "content"]))


def beside_a_text(item, size, name="a.jsonl", key="more"):
    return write(name, f'{{"text": "a", "{key}": [{item * (size // len(item))}0]}}')


def keys(name):
    return write(name, json.dumps(dict.fromkeys(["text", *range(300_000)], "a")))


WORST = {
    "equal values": (lambda: parquet({"text": long_values()}), TOO_PACKED),
    "floats": (lambda: beside_a_text("1.5,", 20_000_000), TOO_LONG),
}
CASES = WORST | {
    "equal values, not compressed": (
        lambda: parquet({"text": long_values()}, compression="none"),
        "64 records",
    ),
    "equal values over the limit": (
        lambda: parquet({"text": long_values(MAX_RECORD + 1)}, compression="none"),
        TOO_LONG,
    ),
    "categories": (lambda: parquet({"text": long_values()}, store_schema=True), TOO_PACKED),
    "equal values, unused": (lambda: parquet({"text": ["a"] * 64, "b": long_values()}), "64 rec"),
    "equal messages": (lambda: parquet({"messages": chat_of(long_values())}), TOO_PACKED),
    "equal beginnings": (
        lambda: parquet(
            {"text": ["a" * 2_000_000] * 64},
            use_dictionary=False,
            column_encoding="DELTA_BYTE_ARRAY",
        ),
        TOO_PACKED,
    ),
    "a run of numbers": (lambda: parquet({"messages": one_list(pa.nulls(10**7))}), TOO_PACKED),
    "a run of records": (lambda: parquet({"text": pa.nulls(10**7, pa.string())}), TOO_PACKED),
    "a long list": (
        lambda: parquet({"messages": one_list(pa.array(np.arange(1_100_000)))}),
        TOO_MANY,
    ),
    "a bomb": (lambda: write("a.txt.bz2", bz2.compress(b"a" * 10**6) * 2_000), TOO_PACKED),
    "lists": (lambda: beside_a_text("[[[[]]]],", 9_900_000), "1 record"),
    "objects": (lambda: beside_a_text('{"":{}},', 20_000_000, "a.json"), TOO_LONG),
    "values under data": (lambda: beside_a_text("1,", 20_000_000, "a.json", "data"), TOO_MANY),
    "long members": (
        lambda: write("a.json", json.dumps(dict.fromkeys(["text", *"abc"], "a" * 4_000_000))),
        TOO_LONG,
    ),
    "keys in a line": (lambda: keys("a.jsonl"), TOO_WIDE),
    "keys in an object": (lambda: keys("a.json"), TOO_WIDE),
    "columns": (lambda: write("a.csv", "text" + ",a" * 1_000_000), TOO_WIDE),
    "cells of many lines": (
        lambda: write("a.csv", "text,id\n" + f'"{"a" * 999}\n",' * 20_000),
        TOO_LONG,
    ),
    "a huge integer": (lambda: beside_a_text("9", 9_000_000), "4300 digits"),
    "deep lists": (lambda: beside_a_text("[", 9_000_000), "recursion"),
    "only blank lines": (lambda: write("a.txt", "\n" * 20_000_000), "holds no text"),
}


def capped(limit, *words, size=2 * 10**9):
    """The exit status, the peak in MB, and what was printed."""
    env = {"OMP_NUM_THREADS": "1", "GLIBC_TUNABLES": ""}  # A user's heap.
    result = python("-c", CAPPED, limit, str(size), "train", *words, env=env)
    status, peak = map(int, result.stdout.split()[-2:])
    return status, peak, result.stdout + result.stderr


@pytest.mark.parametrize("case", CASES)
def test_a_file_is_read_or_refused_for_what_it_holds(case):
    make, expected = CASES[case]
    status, peak, printed = capped("RLIMIT_AS", "--preview", "--data", make())
    assert expected in printed
    assert status == (0 if " rec" in expected else 2)
    assert peak < 600


@pytest.mark.parametrize(
    "make",
    [
        lambda: beside_a_text("[[[[]]]],", 9_900_000),
        lambda: write("a.csv", f'messages,id\n"[{"[[[[]]]]," * 1_000_000}0]",1'),
    ],
    ids=["json", "cell"],
)
def test_a_record_that_the_memory_left_can_not_take_gets_a_message(make):
    status, _, printed = capped("RLIMIT_DATA", "--preview", "--data", make(), size=2 * 10**8)
    assert (status, "holds too much for the memory" in printed) == (2, True), printed


@pytest.mark.long(reason="a fresh interpreter imports Transformers, under a cap on memory")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("case", WORST)
def test_so_it_is_beside_torch(case, limit):
    make, expected = CASES[case]
    model = tiny.save_language_model("tiny")
    status, _, printed = capped(limit, "--model", str(model), "--data", make())
    assert (status, expected in printed) == (2, True), printed
    assert not os.path.exists("outputs")


@pytest.mark.parametrize(
    ("name", "opening", "line", "closing"),
    [
        ("a.jsonl", "", "\n", '{"text": "a"}'),
        ("a.json", "[", " \r\n", '{"text": "a"}]'),
        ("a.txt", "", "\n", "a"),
        ("a.csv", "text,id\n", ",\n", "a,1"),
    ],
)
def test_a_blank_line_costs_no_call_of_python(name, opening, line, closing):
    calls = []
    write(name, opening + line * 300_000 + closing)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        assert [text.strip() for text in read(name)] == ["a"]
    finally:
        sys.setprofile(None)
    assert len([name for name in calls if name != "lines"]) < 10_000  # That one only hands on.


def test_parquet_that_repeats_a_long_prompt_is_still_read():
    system = "Be brief. " * 300
    chats = [[{"role": "system", "content": system}, *CHAT]] * 3000
    columns = {"messages": chats, "system": equal("", 3000)}
    for categories in (False, True):
        assert len(read(parquet(columns, store_schema=categories, row_group_size=700))) == 3000


def test_a_file_of_flags_that_stands_for_much_more_is_refused():
    levels = [f"k{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(12)]
    for name, content, message in [
        ("a.yaml", "\n".join(["k0: &a0 a", *levels]), "too large"),
        ("a.yaml", "a: &a [*a]", "not valid YAML"),
        ("a.json", '{"a": ' + "[" * 50_000, "not valid JSON"),
        ("a.json", '{"a": ' + "9" * 50_000 + "}", "not valid JSON"),
    ]:
        with pytest.raises(GaudiError, match=message):
            read_flags(Path(write(name, content)))
