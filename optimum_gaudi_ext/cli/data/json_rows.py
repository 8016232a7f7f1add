"""Reads JSON Lines and JSON a record at a time. `json.load` would hold the whole file."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.data.columns import Columns
from optimum_gaudi_ext.cli.data.decoding import MAX_RECORD, Note, too_large
from optimum_gaudi_ext.planning.messages import GaudiError

_READ_AHEAD = 65_536
_LONGEST_WORD = 16  # An error this near to the end of what was read may be a word cut in two.
_NO_SPACE = re.compile(r"[^\s\ufeff]")
_DATA = re.compile(r'"data"\s*:\s*(?=\[)')
_FORMS = 'Write one record a line, such as {"text": "..."}, or one array of such records.'


class _Spelt(float):
    """A number that remembers how it was written, so that 1.50 stays 1.50 as text."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


_DECODER = json.JSONDecoder(parse_float=_Spelt)


def json_rows(
    path: Path, parts: Iterator[str], columns: Columns, note: Note
) -> Iterator[tuple[str, Any]]:
    """Values one after another, arrays of them, or in a .json file one array under "data"."""
    stream = _Stream(path, parts)
    if stream.peek() == "{" and path.suffix.lower() == ".json":
        yield from _under_data(path, stream, columns, note)
    while opening := stream.peek():
        if opening == "[":
            yield from _array(stream)
        else:
            yield stream.value()


def _under_data(
    path: Path, stream: "_Stream", columns: Columns, note: Note
) -> Iterator[tuple[str, Any]]:
    """Reads nothing if the object ahead is a record itself, or has no such array."""
    text = stream.ahead()
    outer, length = _before_data(text)
    if not length:
        return
    outer = _object_in(text) or outer
    if columns.fit(list(outer)) and not columns.fit(list(_object_in(text[length + 1 :]))):
        return
    del outer["data"]
    _refuse_two_readings(path, outer, columns)
    stream.advance(length)
    yield from _array(stream)
    while stream.peek() == ",":
        stream.expect(",")
        key = str(stream.value()[1])
        stream.expect(":")
        outer[key] = stream.value()[1]
    stream.expect("}")
    _refuse_two_readings(path, outer, columns)
    if outer:
        note(f"Left out of {path}: {', '.join(repr(key[:40]) for key in list(outer)[:5])}.")


def _refuse_two_readings(path: Path, outer: dict[str, Any], columns: Columns) -> None:
    if columns.fit([key for key, value in outer.items() if value]):
        raise GaudiError(
            f'{path}: its first object is a record, and has records under "data" too. Name the '
            "file .jsonl to learn from the object, or save the array alone."
        )


def _before_data(text: str) -> tuple[dict[str, Any], int]:
    for found in itertools.islice(_DATA.finditer(text), 10):
        outer = _object_in(text[: found.start()] + '"data": 0}')
        if "data" in outer:  # Or else that key belongs to another object.
            return outer, found.end()
    return {}, 0


def _object_in(text: str) -> dict[str, Any]:
    """The object that the text opens with, if it is whole."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := _DECODER.raw_decode(text.lstrip())[0], dict):
            return value
    return {}


def _array(stream: "_Stream") -> Iterator[tuple[str, Any]]:
    stream.expect("[")
    while stream.peek() != "]":
        yield stream.value()
        if stream.peek() != "]":
            stream.expect(",")
    stream.expect("]")


class _Stream:
    def __init__(self, path: Path, parts: Iterator[str]) -> None:
        self._path, self._parts = path, parts
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while not (found := _NO_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read():
                return ""
        self._move_to(found.start())
        return found[0]

    def ahead(self) -> str:
        return self._text[self._at :]

    def advance(self, length: int) -> None:
        self._move_to(self._at + length)

    def expect(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            raise self._broken(f"expecting {mark!r}, not {found or 'the end of the file'!r}")
        self._at += 1

    def value(self) -> tuple[str, Any]:
        self.peek()
        where = f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                near_the_end = error.pos > len(self._text) - _LONGEST_WORD
                if near_the_end or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > MAX_RECORD:
                        raise too_large(where) from None
                    if self._read():
                        continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                found = self._text[error.pos : error.pos + 20] or "the end of the file"
                cause = f"{error.msg.removesuffix(' at')} at {found!r}"
                raise self._broken(cause + (f", line {line}" * (line > self._line))) from error
            except (RecursionError, ValueError) as error:
                raise self._broken(str(error)) from error
        if end - self._at > MAX_RECORD:
            raise too_large(where)
        self._move_to(end)
        return where, value

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        wanted, parts = max(_READ_AHEAD, len(self._text) - self._at), []
        for part in self._parts:
            parts.append(part)
            if (wanted := wanted - len(part)) <= 0:
                break
        if parts:
            self._text, self._at = self._text[self._at :] + "".join(parts), 0
        return bool(parts)

    def _broken(self, cause: str) -> GaudiError:
        return GaudiError(f"{self._path}, line {self._line}: not valid JSON ({cause}). {_FORMS}")
