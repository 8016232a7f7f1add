"""Turns a file's bytes into text with "\\n" line ends, in one pass, so that a pipe works too."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError

MAX_RECORD = 10_000_000  # Characters.
_FRAGMENT = 65_536
_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")

Note = Callable[[str], None]


def too_large(where: str, hint: str = "") -> GaudiError:
    return GaudiError(
        f"{where}: this record is over the limit of {MAX_RECORD:,} characters. {hint}"
        "Split it, or save it as a text file, which has no limit."
    )


def fragments(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Each line, and a long one in several parts. `encoding` is for a file with no BOM."""
    line = 1
    try:
        with path.open("rb") as file:
            marked = json.detect_encoding(file.peek(4)[:4])
            encoding = marked if marked in _WITH_BOM else encoding or "utf-8"
            text = io.TextIOWrapper(file, encoding)
            while fragment := text.readline(_FRAGMENT):
                if "\0" in fragment:
                    raise _not_text(path, line, encoding, ", as it holds NUL bytes")
                yield fragment.removeprefix("\ufeff")  # Files that were joined keep their BOMs.
                line += fragment.endswith("\n")
    except OSError as error:
        raise GaudiError(f"{path} can't be read: {error.strerror}.") from error
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise _not_text(path, line, str(encoding)) from error


def _not_text(path: Path, line: int, encoding: str, cause: str = "") -> GaudiError:
    return GaudiError(
        f"{path}, line {line}: this is not {encoding.removesuffix('-sig').upper()} text{cause}. "
        "Save the file as UTF-8, or pass --encoding with the one that it was saved in, such as "
        "cp1252, cp1250 or utf-16-le. That flag holds for every file with no byte-order mark."
    )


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
