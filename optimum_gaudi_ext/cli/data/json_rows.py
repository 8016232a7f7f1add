"""Reads JSON Lines and JSON a record at a time. `json.load` would hold the whole file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.data.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.planning.messages import GaudiError

_READ_AHEAD = 65_536
_LONGEST_WORD = 16  # An error this near to the end of what was read may be a word cut in two.
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
_WRAPPER = re.compile(r'\{\s*"data"\s*:\s*(?=\[)')
_FORMS = 'Write one record a line, such as {"text": "..."}, or one array of such records.'


class _Spelt(float):
    """A number that remembers how it was written, so that 1.50 stays 1.50 as text."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


_DECODER = json.JSONDecoder(parse_float=_Spelt)


def json_rows(path: Path, parts: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Values one after another, arrays of them, or in a .json file one array under "data"."""
    stream = _Stream(path, parts)
    if stream.peek() and path.suffix.lower() == ".json" and stream.skip(_WRAPPER):
        yield from _array(stream)
        stream.expect("}")
    while opening := stream.peek():
        if opening == "[":
            yield from _array(stream)
        else:
            yield stream.value()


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
        while self.skip(_SPACE) and self._at == len(self._text) and self._read():
            pass
        return self._text[self._at : self._at + 1]

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if found := pattern.match(self._text, self._at):
            self._move_to(found.end())
        return bool(found)

    def expect(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            raise self._broken(f"expecting {mark!r}, not {found or 'the end of the file'!r}")
        self._at += 1

    def value(self) -> tuple[str, Any]:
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
