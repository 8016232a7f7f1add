"""Reads CSV and TSV with the `csv` module, which retypes nothing and knows its line."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from optimum_gaudi_ext.cli.data.columns import Columns
from optimum_gaudi_ext.cli.data.decoding import MAX_RECORD, Note, too_large
from optimum_gaudi_ext.planning.messages import GaudiError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is part of the text.
HEADER_WITHIN = 30  # Lines.
_QUOTING = 'Put a cell that holds a separator, a line break or a " in quotes, and double its own ".'


@dataclass(frozen=True)
class _Header:
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # Written as "a, b, c", so such a space is no part of a cell.


def csv_rows(
    path: Path, lines: Iterator[str], columns: Columns, note: Note
) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(MAX_RECORD)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    header = _find_header(path, top, columns)
    if title := "".join(top[: header.line - 1]).strip(_SEPARATORS + ' \n"'):
        note(f"{path} has its header in line {header.line}. Left out above it: {title[:60]!r}.")
    width = len(header.names)
    for where, cells in _cells(path, itertools.chain(top[header.line :], lines), header, note):
        if not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise GaudiError(
                f"{where}: the header has {width} columns, but this row has {len(cells)}. "
                + _QUOTING
            )
        if width > 1 and tuple(cell.strip() for cell in cells[:width]) == header.names:
            note(f"{path} repeats its header, which is left out.")
        else:
            yield where, dict(zip(header.names, cells, strict=False))


def header_separators(top: list[str], columns: Columns) -> list[str | None]:
    """For each line that is not empty, the separator by which it names the columns, if any."""
    return [_header_separator(line, columns) for line in _filled(top)]


def _header_separator(line: str, columns: Columns) -> str | None:
    for separator in _SEPARATORS:
        names = _names(line, separator)
        if sum(map(bool, names)) > 1 and columns.fit(names):  # One may be an indented heading.
            return separator
    return None


def _cells(
    path: Path, lines: Iterator[str], header: _Header, note: Note
) -> Iterator[tuple[str, list[str]]]:
    held: list[str] = []  # The lines of one row.

    def holding() -> Iterator[str]:
        for line in lines:
            held.append(line)
            yield line

    reader = csv.reader(
        holding(),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        held.clear()
        where = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where, "Is a quote left open? ") from error
            if header.separator != "\t" or len(held) > 1 or "end of data" in str(error):
                raise GaudiError(
                    f"{where}: a quote is not closed at the end of its cell. {_QUOTING}"
                ) from error
            # Many TSV files know no quoting, and a text may well open with a quotation.
            cells = held[0].removesuffix("\n").split("\t")
        if len(held) > 1 and header.separator == "\t" and _are_rows(held, len(header.names)):
            note(f"{where}: quotes make one record of {len(held)} rows. Is a quote stray?")
        yield where, cells


def _are_rows(lines: list[str], width: int) -> bool:
    return width > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines)


def _find_header(path: Path, top: list[str], columns: Columns) -> _Header:
    """The first line that names the columns, under whichever separator makes it do so."""
    hint = ""
    for number, line in enumerate(top, start=1):
        above, below = top[: number - 1], _filled(top[number:])
        for separator in _SEPARATORS:
            names = _names(line, separator)
            if not (kinds := columns.fit(names)) or _is_title(names, below, columns):
                continue
            if len(kinds[0]) == 1 and _is_data(line, above, below, separator):
                hint = hint or f" If line {number} is the header, delete the lines above it."
                continue
            columns.choose(f"{path}, line {number}", names)  # Refuses a doubled name.
            if separator not in line:
                lone = _NO_SEPARATOR if path.suffix.lower() == ".csv" else "\t"
                return _Header(number, names, lone, spaced=False)
            spaced = separator != "\t" and line.count(f"{separator} ") >= max(len(names) - 1, 1)
            return _Header(number, names, separator, spaced)
    found = ((number, _names(line, s)) for number, line in enumerate(top, 1) for s in _SEPARATORS)
    number, names = max(found, key=lambda row: min(len(row[1]), 2))
    raise GaudiError(f"{columns.missing(f'{path}, line {number}', names)}{hint}")


def _names(line: str, separator: str) -> tuple[str, ...]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _is_spaced(line: str, separator: str) -> bool:
    return separator != "\t" and 0 < line.count(separator) == line.count(f"{separator} ")


def _filled(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip(_SEPARATORS + " \n")]


def _is_data(line: str, above: list[str], below: list[str], separator: str) -> bool:
    """A cell can say "text" too. Then a line above is as wide, and may be the header."""
    names = _names(line, separator)
    if len(names) < 2:
        return False
    if below and names[0].isalpha() and below[0].partition(separator)[0].isdigit():
        return False  # It names the column that numbers the rows.
    if not _is_spaced(line, separator):  # Then one that is, such as "Notes, May", is a title.
        above = [other for other in above if not _is_spaced(other, separator)]
    widths = range(len(names), line.count(separator) + 2)  # Its last cells may be empty.
    return any(len(_names(other, separator)) in widths for other in above)


def _is_title(names: tuple[str, ...], below: list[str], columns: Columns) -> bool:
    """A title can say "Text" too. Then a wider header follows it, and a row of that width."""
    if len(names) > 1 or len(below) < 2 or not (mark := _header_separator(below[0], columns)):
        return False
    wider = _names(below[0], mark)
    is_prose = _is_spaced(below[0], mark) and any(" " in name for name in wider)
    return not is_prose and len(wider) == len(_names(below[1], mark))
