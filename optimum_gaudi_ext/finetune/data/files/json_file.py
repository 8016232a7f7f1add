"""Reads JSON Lines and JSON a record at a time. `json.load` would hold the whole file.

Not with ijson, which refuses the NaN that Python writes, respells numbers, and knows no lines.
"""

import functools
import gc
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.files.archives import unpacked_name
from optimum_gaudi_ext.finetune.data.files.bounds import check_columns, check_values, out_of_memory
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD, Note, too_large
from optimum_gaudi_ext.finetune.data.files.file_format import DataFile, FileFormat, Located
from optimum_gaudi_ext.planning.messages import GaudiError

_READ_AHEAD = 65_536
_LONGEST_WORD = 16  # A value or an error this near to the end of what was read may be cut in two.
_NO_SPACE = re.compile(r"[^\s\ufeff]")
_FORMS = 'Write one record a line, such as {"text": "..."}, or one array of such records.'


class _FloatAsWritten(float):
    """So that 1.50 stays 1.50 as text."""

    __slots__ = ("_spelling",)  # A record may hold millions.

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


# Floats that are short enough to be millions in a record have few spellings.
_DECODER = json.JSONDecoder(parse_float=functools.lru_cache(2**14)(_FloatAsWritten))


def _decode(text: str, start: int) -> tuple[Any, int]:
    collects = gc.isenabled()
    gc.disable()  # JSON has no cycles, and looking for them in millions of lists takes far longer.
    try:
        return _DECODER.raw_decode(text, start)
    finally:
        if collects:
            gc.enable()


def _records(file: DataFile) -> Iterator[Located]:
    """Values one after another, arrays of them, or in a .json file one array under "data"."""
    stream = _Stream(file.path, file.text)
    if stream.peek() == "{" and unpacked_name(file.path).suffix.lower() == ".json":
        yield from _first_object(file.path, stream, file.columns, file.note)
    while opening := stream.peek():
        yield from stream.array() if opening == "[" else [stream.value()]


def _first_object(path: Path, stream: "_Stream", columns: Columns, note: Note) -> Iterator[Located]:
    """It is a record itself, or has the records under "data"."""
    where, outer, first, has_records = stream.where, {}, [], False
    start = stream.position
    for count, _ in enumerate(stream.members("{}"), start=1):
        check_columns(where, count)
        key = str(stream.value()[1])
        stream.expect(":")
        if key == "data" and stream.peek() == "[":
            before = stream.position
            first = list(itertools.islice(items := stream.array(), 1))
            has_records = any(_is_a_record(*item, columns) for item in first)
            if has_records:
                yield from itertools.chain(first, items)
                start += stream.position - before
            for values, _ in enumerate(items):  # Of an array that is part of one record.
                check_values(where, values)
                if stream.position - start > MAX_RECORD:
                    at, item = first[0]
                    if isinstance(item, dict):
                        columns.choose(at, list(item))  # The likelier fault.
                    raise too_large(where)
        else:
            outer[key] = stream.value()[1]
        if stream.position - start > MAX_RECORD:
            raise too_large(where)
    if not has_records:  # Where neither has the columns, the error should list those of `first`.
        yield from [(where, outer)] if columns.fit(list(outer)) or not first else first
    elif columns.fit([key for key, value in outer.items() if value]):
        raise GaudiError(
            f'{path}: its first object is a record, and has records under "data" too. Name the '
            "file .jsonl to learn from the object, or save the array alone."
        )
    elif outer:
        note(f"Left out of {path}: {', '.join(repr(key[:40]) for key in list(outer)[:5])}.")


def _is_a_record(where: str, value: Any, columns: Columns) -> bool:
    if not isinstance(value, dict):
        return False
    check_columns(where, len(value))
    return bool(columns.fit(list(value)))


class _Stream:
    def __init__(self, path: Path, parts: Iterator[str]) -> None:
        self._path, self._parts = path, parts
        self._text, self._at, self._line = "", 0, 1
        self._dropped = 0

    @property
    def position(self) -> int:
        return self._dropped + self._at

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while not (found := _NO_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read():
                return ""
        self._move_to(found.start())
        return found[0]

    def expect(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            raise self._broken(f"expecting {mark!r}, not {found or 'the end of the file'!r}")
        self._at += 1

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of an array or object, for the caller to read it."""
        self.expect(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.expect(",")
        self.expect(brackets[1])

    def array(self) -> Iterator[Located]:
        return (self.value() for _ in self.members("[]"))

    def value(self) -> Located:
        self.peek()
        while True:
            value = fault = None
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                fault, end = error, len(self._text) if "Unterminated" in error.msg else error.pos
            except (RecursionError, ValueError) as error:
                raise self._broken(str(error)) from error
            except MemoryError as error:
                raise out_of_memory(self.where) from error
            if end - self._at > MAX_RECORD:
                raise too_large(self.where)
            if end < len(self._text) - _LONGEST_WORD or not self._read():
                break
        if fault:
            line = self._line + self._text.count("\n", self._at, fault.pos)
            found = self._text[fault.pos : fault.pos + 20] or "the end of the file"
            cause = f"{fault.msg.removesuffix(' at')} at {found!r}"
            raise self._broken(cause + (f", line {line}" * (line > self._line))) from fault
        where = self.where
        self._move_to(end)
        return where, value

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        """Many times what is held, so that a long record is parsed only a few times."""
        held = len(self._text) - self._at
        wanted, parts = max(_READ_AHEAD, min(15 * held, MAX_RECORD - held)), []
        while wanted > 0 and (part := next(self._parts, None)) is not None:
            parts.append(part)
            wanted -= len(part)
        if parts:
            self._dropped += self._at
            self._text, self._at = self._text[self._at :] + "".join(parts), 0
        return bool(parts)

    def _broken(self, cause: str) -> GaudiError:
        return GaudiError(f"{self.where}: not valid JSON ({cause}). {_FORMS}")


JSON = FileFormat(("JSON Lines", "JSON"), (".jsonl", ".ndjson", ".json"), _records)
