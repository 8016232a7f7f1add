import json
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli.sweep.space import read_space

YAML = "learning_rate: {low: 1e-5, high: 1e-3, log: true}\nbatch: [4, 8]  # é\n"
SPACE = {"learning_rate": {"low": 0.00001, "high": 0.001, "log": True}, "batch": [4, 8]}


def read(content):
    Path("space").write_bytes(content.encode() if isinstance(content, str) else content)
    return {name: flag.values for name, flag in read_space("space").items()}


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        json.dumps(SPACE, indent="\t"),
        json.dumps(SPACE).encode("utf-16"),
        "---\n--learning-rate:\n  low: '1E-5'\n  high: .001\n  log: yes\nbatch:\n- 4\n- 8",
    ],
)
def test_files_as_people_save_them(content):
    assert read(content) == SPACE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[no, epoch, off]", ["no", "epoch", "off"]),
        ("[1e-5, 3E-4, 010, 1_000, '7', 1:30]", [0.00001, 0.0003, 10, 1000, "7", "1:30"]),
        ("[64_32, 0x10, 2026-01-31]", ["64_32", "0x10", "2026-01-31"]),
        ('["", --x]', [False, True]),
        ("[true, False]", [True, False]),
        ("{low: 1, high: 7, step: 2}", {"low": 1, "high": 7, "step": 2, "log": False}),
        ("{low: 0, high: 0.3, step: 0.1}", {"low": 0.0, "high": 0.3, "step": 0.1, "log": False}),
    ],
)
def test_values_keep_the_meaning_that_they_have_on_a_command_line(text, expected):
    assert repr(read(f"x: {text}")["x"]) == repr(expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "one line for each flag"),
        ("- 1", "one line for each flag"),
        ("x: [1", "neither YAML nor JSON"),
        (b"x: [\xe9]", "UTF-8"),
        ("x: &a [*a]", "neither YAML nor JSON"),
        ("x: [--x]", "two choices"),
        ("x: [https://me:hunter2@a.invalid]", "a password or a token"),
        ("hub_token: [a]", "named like a secret"),
        ("x: [1]\nx: [2]", "x appears twice"),
        ('{"x": [1], "x": [2]}', "x appears twice"),
        ("a_b: [1]\na-b: [2]", "a_b appears twice"),
        ("x: {low: 1, low: 2, high: 3}", "low appears twice"),
        ("a b: [1]", "not the name of a flag"),
        ("output_dir: [a]", "a folder of its own"),
        ("x: 1e-5, 1e-4", "must be a list"),
        ("x: []", "must be a list"),
        ("x: [1, null]", "the choice null"),
        ("x: [[1, 2]]", "Each must be"),
        ("x: [0,1, 0,2]", "decimals take a point"),
        ("x: {min: 1, max: 2}", "needs low and high"),
        ("x: {low: 1, high: 2, scale: log}", "not low, high, scale"),
        ("x: {low: 1e-3, high: 1e-5}", "above high"),
        ("x: {low: 0, high: 0.1, log: true}", "can't reach zero"),
        ("x: {low: -1, high: 1, log: true}", "can't reach zero"),
        ("x: {low: 1, high: .inf}", "not a finite number"),
        ('{"x": {"low": 1, "high": NaN}}', "not a finite number"),
        ("x: {low: 1, high: 2, log: maybe}", "true or false"),
        ("x: {low: 0, high: 1}", "whole or fractional"),
        ("x: {low: 1, high: 9, step: 2, log: true}", "can't go with log"),
        ("x: {low: 1, high: 9, step: 0}", "above 0"),
        ("x: {low: 1, high: 9, step: 3}", "doesn't reach 9"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(content, cause):
    with pytest.raises(GaudiError, match=f"--space space.*{cause}"):
        read(content)


def test_a_repeated_key_does_not_print_its_values():
    with pytest.raises(GaudiError) as error:
        read("hub_token: hunter2\nhub_token: hunter2")
    assert "hunter2" not in str(error.value)
