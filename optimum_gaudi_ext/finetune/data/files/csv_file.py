"""Reads CSV and TSV with the `csv` module, which retypes nothing and knows its line."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from optimum_gaudi_ext.finetune.data.files.csv_header import (
    HEADER_WITHIN,
    SEPARATORS,
    Header,
    find_header,
)
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD, Note, too_large
from optimum_gaudi_ext.finetune.data.files.file_format import DataFile, FileFormat, Located
from optimum_gaudi_ext.planning.messages import GaudiError

_MOST_AT_THE_TOP = 1_000_000  # Characters. Each of those lines is parsed many times.
_QUOTING = 'Put a cell that holds a separator, a line break or a " in quotes, and double its own ".'


def _records(file: DataFile) -> Iterator[Located]:
    path, lines, note = file.path, file.lines(), file.note
    csv.field_size_limit(MAX_RECORD)
    top, size = [], 0
    for line in itertools.islice(lines, HEADER_WITHIN):
        top.append(line)
        if (size := size + len(line)) > _MOST_AT_THE_TOP:
            break
    if not any(map(str.strip, itertools.chain(top, lines))):
        return
    header = find_header(path, top, file.columns)
    if title := "".join(top[: header.line - 1]).strip(SEPARATORS + ' \n"'):
        note(f"{path} has its header in line {header.line}. Left out above it: {title[:60]!r}.")
    width = len(header.names)
    for where, cells in _cells(path, itertools.chain(top[header.line :], lines), header, note):
        if not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise GaudiError(
                f"{where}: the header has {width} columns, but this record has {len(cells)}. "
                + _QUOTING
            )
        if width > 1 and tuple(cell.strip() for cell in cells[:width]) == header.names:
            note(f"{path} repeats its header, which is left out.")
        else:
            yield where, dict(zip(header.names, cells, strict=False))


def _cells(
    path: Path, lines: Iterator[str], header: Header, note: Note
) -> Iterator[tuple[str, list[str]]]:
    held: list[str] = []  # The lines of one record.
    where, blank = "", f"{header.separator} \n"

    def holding() -> Iterator[str]:
        nonlocal where
        size = 0
        for number, line in enumerate(lines, start=header.line + 1):
            if not held:
                if not line.strip(blank):
                    continue
                where, size = f"{path}, line {number}", 0
            if (size := size + len(line)) > MAX_RECORD:
                raise too_large(where, "Is a quote left open? ")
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
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if header.separator != "\t" or len(held) > 1 or "end of data" in str(error):
                raise GaudiError(
                    f"{where}: a quote is not closed at the end of its cell. {_QUOTING}"
                ) from error
            # Many TSV files know no quoting, and a text may well open with a quotation.
            cells = held[0].removesuffix("\n").split("\t")
        if (
            len(held) > 1
            and header.separator == "\t"
            and _could_be_records(held, len(header.names))
        ):
            note(f"{where}: quotes make one record of {len(held)} lines. Is a quote stray?")
        yield where, cells


def _could_be_records(lines: list[str], width: int) -> bool:
    return width > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines)


CSV = FileFormat(("CSV", "TSV"), (".csv", ".tsv", ".tab"), _records)
