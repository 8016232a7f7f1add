"""Finds a table's header among its first lines, under whichever separator it has."""

import csv
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.files.archives import unpacked_name
from optimum_gaudi_ext.finetune.data.files.bounds import MAX_COLUMNS, check_columns
from optimum_gaudi_ext.planning.messages import GaudiError

HEADER_WITHIN = 30  # Lines.
SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is part of the text.
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_DATE = re.compile(r"\d+([-./])\d+\1\d+")


@dataclass(frozen=True)
class Header:
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # Written as "a, b, c", so such a space is no part of a cell.


def find_header(path: Path, top: list[str], columns: Columns) -> Header:
    """The first line that names the columns, under whichever separator makes it do so."""
    hint = ""
    for number, line in enumerate(top, start=1):
        above, below = top[: number - 1], _filled(top[number:])
        for separator in sorted(SEPARATORS, key=lambda mark: mark not in line):
            names = _names(line, separator)
            if len(names) > MAX_COLUMNS:
                continue
            if not (kinds := columns.fit(names)) or _is_title(names, below, columns):
                continue
            if _filled(above) and _is_data(line, kinds[0], above, below, separator):
                hint = hint or f" If line {number} is the header, delete the lines above it."
                continue
            columns.choose(f"{path}, line {number}", names)  # Refuses a doubled name.
            if separator not in line:
                lone = _NO_SEPARATOR if unpacked_name(path).suffix.lower() == ".csv" else "\t"
                return Header(number, names, lone, spaced=False)
            spaced = separator != "\t" and line.count(f"{separator} ") >= max(len(names) - 1, 1)
            return Header(number, names, separator, spaced)
    found = ((number, _names(line, s)) for number, line in enumerate(top, 1) for s in SEPARATORS)
    number, names = max(found, key=lambda one: min(len(one[1]), 2))
    check_columns(f"{path}, line {number}", len(names))
    raise GaudiError(f"{columns.missing(f'{path}, line {number}', names)}{hint}")


def header_separators(top: list[str], columns: Columns) -> list[str | None]:
    """For each line that is not empty, the separator by which it names the columns, if any."""
    lines = _filled(top)
    return [_separator(line, below, columns) for line, below in pairwise([*lines, ""])]


def _separator(line: str, below: str, columns: Columns) -> str | None:
    for mark in SEPARATORS:
        if mark in line and columns.fit(names := _names(line, mark)):
            is_record = below.count(mark) >= line.count(mark) and not below.startswith(mark)
            if is_record or sum(map(bool, names)) > 1:  # Or else it is an indented heading.
                return mark
    return None


def _names(line: str, separator: str) -> tuple[str, ...]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _is_spaced(line: str, separator: str) -> bool:
    return separator != "\t" and 0 < line.count(separator) == line.count(f"{separator} ")


def _filled(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip(SEPARATORS + " \n")]


def _is_data(
    line: str, kind: dict[str, list[str]], above: list[str], below: list[str], separator: str
) -> bool:
    """A cell can say "text" too. Then more of its column do, or a line above may be the header."""
    names = _names(line, separator)
    records = [cells for other in below if len(cells := _names(other, separator)) == len(names)]
    places = [names.index(candidates[0]) for candidates in kind.values()]
    if any(cells != names and all(cells[at] == names[at] for at in places) for cells in records):
        return True
    if len(kind) > 1 or len(names) < 2 or _heads_numbers(names, below, separator):
        return False
    if not _is_spaced(line, separator) and not any(map(_NUMBER.fullmatch, names)):
        above = [other for other in above if not _is_spaced(other, separator)]  # "Notes, May".
    widths = range(len(names), line.count(separator) + 2)  # Its last cells may be empty.
    return any(
        len(cells) in widths and all(name and not _DATE.match(name) for name in cells[1:])
        for cells in (_names(other, separator) for other in above)
    )


def _heads_numbers(names: tuple[str, ...], below: list[str], separator: str) -> bool:
    """A name over a column of numbers marks a header."""
    records = [cells for line in below if len(cells := _names(line, separator)) == len(names)]
    has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in zip(*records, strict=True))
    return has_numbers and not any(map(_NUMBER.fullmatch, names))


def _is_title(names: tuple[str, ...], below: list[str], columns: Columns) -> bool:
    """A title can say "Text" too. Then a wider header follows it, and a record of that width."""
    if len(names) > 1 or len(below) < 2 or not (mark := _separator(below[0], below[1], columns)):
        return False
    wider = _names(below[0], mark)
    if _is_spaced(below[0], mark) and not all(map(str.isidentifier, wider)):  # As a sentence is.
        return _heads_numbers(wider, below[1:], mark)
    return len(wider) == len(_names(below[1], mark)) > 1
