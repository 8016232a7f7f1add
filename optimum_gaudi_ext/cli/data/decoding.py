"""Turns a file's bytes into text with "\\n" line ends, in one pass, so that a pipe works too."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError

MAX_RECORD = 10_000_000  # Characters.
_FRAGMENT = 65_536
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # How "surrogateescape" marks such a byte.
# Western text has no run of unlike accented letters. Cyrillic, Greek and CJK code pages do.
_OTHER_CODE_PAGE = re.compile(rb"([\xa1-\xff])(?!\1\1)[\xa1-\xff]{3}|(?:[\x81-\x83][\x40-\xfc]){3}")
# Windows-1252 that is valid UTF-8 by chance: a word's last letter, accented, and closing marks.
_MARK = rb"[\x85\x91-\x94\x96\x97\xa0\xab\xbb]"
_BY_CHANCE = re.compile(
    rb"(?:(?<![a-z])[\xc4-\xcd\xd0-\xde]|\xdf|[\xe0\xe1\xe3-\xef]%b)%b(?![A-Za-z])" % (_MARK, _MARK)
)
# Only this reading of them is in no language: N'Ko at the end of a Latin word, for "ß…".
_SHARP_S = re.compile("[A-Za-z][\u07c0-\u07ff]")

Note = Callable[[str], None]


def too_large(where: str, hint: str = "") -> GaudiError:
    return GaudiError(
        f"{where}: this record is over the limit of {MAX_RECORD:,} characters. {hint}"
        "Split it, or save it as a text file, which has no limit."
    )


def fragments(path: Path, note: Note) -> Iterator[str]:
    """Each line, and a long one in several parts."""
    line, encoding = 1, "utf-8"
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])  # By the BOM, or else by the NULs.
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            text = io.TextIOWrapper(file, encoding, errors)
            code_page = _CodePage(path, note)
            while fragment := text.readline(_FRAGMENT):
                if "\0" in fragment:
                    raise GaudiError(
                        f"{path}, line {line}: this holds NUL bytes, so it is not text. Save the "
                        "file as UTF-8."
                    )
                if not fragment.isascii():  # Files that were joined keep their byte-order marks.
                    fragment = code_page.decoded(fragment, line).removeprefix("\ufeff")
                yield fragment
                line += fragment.endswith("\n")
    except OSError as error:
        raise GaudiError(f"{path} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise GaudiError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text, as the file's start "
            "is. Save the file again, as UTF-8."
        ) from error


def lines(path: Path, parts: Iterator[str]) -> Iterator[str]:
    number, line = 1, ""
    for part in parts:
        line += part
        if len(line) > MAX_RECORD:
            raise too_large(f"{path}, line {number}")
        if line.endswith("\n"):
            yield line
            number, line = number + 1, ""
    if line:
        yield line


def _has_utf8(fragment: str) -> bool:
    content = _BY_CHANCE.sub(b" ", fragment.encode(errors="surrogateescape"))
    return not content.decode(errors="ignore").isascii()


class _CodePage:
    """The first line beyond ASCII tells UTF-8 from Windows-1252, and the others must agree."""

    def __init__(self, path: Path, note: Note) -> None:
        self._path, self._note = path, note
        self._is_utf8: bool | None = None
        self._decided_at = 0

    def decoded(self, fragment: str, line: int) -> str:
        is_utf8 = not _NOT_UTF8.search(fragment)
        if self._is_utf8 is False or (self._is_utf8 is None and _SHARP_S.search(fragment)):
            is_utf8 = is_utf8 and _has_utf8(fragment)
        if self._is_utf8 is None:
            self._is_utf8, self._decided_at = is_utf8 or _has_utf8(fragment), line
            if not self._is_utf8:
                self._note(f"{self._path} is not UTF-8 (line {line}): read as Windows-1252.")
        if is_utf8 != self._is_utf8:
            cause = f"has another encoding than line {self._decided_at}"
            raise self._refusal(line, "is not UTF-8 text" if line == self._decided_at else cause)
        return fragment if is_utf8 else self._western(fragment, line)

    def _western(self, fragment: str, line: int) -> str:
        content = fragment.encode(errors="surrogateescape")
        text = content.decode("cp1252", "replace")
        if "\ufffd" in text or _OTHER_CODE_PAGE.search(content):
            raise self._refusal(line, "is not UTF-8 text, nor does it look like Windows-1252")
        return text

    def _refusal(self, line: int, cause: str) -> GaudiError:
        return GaudiError(f"{self._path}, line {line}: this {cause}. Save the whole file as UTF-8.")
