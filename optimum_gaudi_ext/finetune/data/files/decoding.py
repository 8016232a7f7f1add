"""Turns a file's bytes into text with "\\n" line ends, in one pass, so that a pipe works too."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError

MAX_RECORD = 10_000_000  # Characters.
BLOCK = 65_536  # Bytes.
_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_SEEMS_BINARY = re.compile(rb"[\0-\x08]|\A%PDF-")  # Or prose about a BMW would be a bitmap.

Note = Callable[[str], None]


def too_large(where: str, hint: str = "") -> GaudiError:
    return GaudiError(
        f"{where}: this record is over the limit of {MAX_RECORD:,} characters. {hint}"
        "Split it, or save it as a text file, which has no limit."
    )


def blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                yield block
    except OSError as error:
        raise GaudiError(f"{path} can't be read: {error.strerror}.") from error


def fragments(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text, in parts of any length. `encoding` is for a file with no BOM."""
    return decoded(path, blocks(path), encoding, "Name a text file.")


def decoded(path: Path, data: Iterator[bytes], encoding: str | None, advice: str) -> Iterator[str]:
    """`advice` is for a file that is no text at all."""
    head = next(data, b"")
    if (marked := json.detect_encoding(head[:4])) in _WITH_BOM:
        encoding = marked
    elif kind := _binary_format(head):
        raise GaudiError(f"{path} is no text, but a binary file of the type {kind}. {advice}")
    encoding, line, opens_a_line = encoding or "utf-8", 1, True
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for block in itertools.chain([head], data, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise _not_text(path, line, encoding, head, advice) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise _not_text(path, line, encoding, block, advice)
        if text:  # Files that were joined keep their BOMs.
            yield text.removeprefix("\ufeff" * opens_a_line).replace("\n\ufeff", "\n")
            line, opens_a_line = line + text.count("\n"), text.endswith("\n")


def _binary_format(head: bytes) -> str | None:
    if not _SEEMS_BINARY.search(head):
        return None
    import filetype

    if kind := filetype.guess(head):
        return f".{kind.extension} ({kind.mime})"
    return ".parquet (Parquet)" if head.startswith(b"PAR1") else None


def _not_text(path: Path, line: int, encoding: str, block: bytes, advice: str) -> GaudiError:
    cause = ", as it holds NUL bytes" * (b"\0" in block)
    if cause and not any(_is_text(block, wide) for wide in _WIDE):
        return GaudiError(f"{path}, line {line}: this is binary data and no text{cause}. {advice}")
    return GaudiError(
        f"{path}, line {line}: this is not {encoding.removesuffix('-sig').upper()} text{cause}. "
        "Save the file as UTF-8, or pass --encoding with the one that it was saved in, such as "
        "cp1252, cp1250 or utf-16-le. That flag holds for every file with no byte-order mark."
    )


def _is_text(block: bytes, encoding: str) -> bool:
    with suppress(UnicodeError):
        return not re.search("[\0-\x08]", codecs.getincrementaldecoder(encoding)().decode(block))
    return False


def lines(path: Path, parts: Iterator[str]) -> Iterator[str]:
    number, rest = 1, ""
    for part in parts:
        head, end, tail = part.rpartition("\n")
        if len(rest) + (part.find("\n") + 1 or len(part)) > MAX_RECORD:
            raise too_large(f"{path}, line {number}")
        if end:
            yield from io.StringIO(rest + head + end, newline="\n")
            number, rest = number + part.count("\n"), ""
        rest += tail
    if rest:
        yield rest
