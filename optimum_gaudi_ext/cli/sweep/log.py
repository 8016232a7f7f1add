"""A trial's log, to which no secret is written, however the trial's output is cut into pieces."""

import codecs
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from optimum_gaudi_ext.finetune import FLAGS_FILE_SUFFIXES
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import HIDDEN, hide_values, secret_values
from optimum_gaudi_ext.runtime.files import write_atomically

# A secret that is known by its form lies within one word, or in the word after "Bearer".
_UP_TO_THE_LAST_WORD = re.compile(r".*(?<!Bearer)\s", re.DOTALL)
_MAY_OPEN_A_SECRET = re.compile(r":|hf_")
_LONGEST_WORD = 2**14
_HARMLESS_OPENING = 3  # So many characters may begin a secret by chance.


def secrets_of(command: Sequence[str]) -> list[str]:
    """Those in a file of flags too."""
    words = list(command)
    for name in (word.rpartition("=")[2] for word in command):
        if name.lower().endswith(FLAGS_FILE_SUFFIXES) and os.path.isfile(name):
            from optimum_gaudi_ext.finetune.flags_file import (
                read_flags,
            )  # Most trials need not wait for this.

            with suppress(GaudiError, OSError):  # It may be any other file.
                words += (w for entry in read_flags(Path(name)).values() for w in entry)
    return secret_values(words)


def clean(log: Path, command: Sequence[str]) -> None:
    """The log of another machine's trial may not be here."""
    printed = os.fsdecode(log.read_bytes()) if log.exists() else ""
    if (hidden := hide_values(printed, secrets_of(command))) != printed:
        write_atomically(log, os.fsencode(hidden))


class Log:
    """Writes at once all but the characters that may yet turn out to be part of a secret."""

    def __init__(self, file: BinaryIO, secrets: Sequence[str]) -> None:
        self._file, self._secrets = file, secrets
        # As the secrets were decoded, and so that any bytes come out as they went in.
        self._decoder = codecs.getincrementaldecoder(sys.getfilesystemencoding())("surrogateescape")
        self._open = ""  # The end of the output, whose meaning later output may change.
        self._shown = 0  # How much of that is written.

    def write(self, printed: bytes) -> None:
        text = self._open + self._decoder.decode(printed)
        spans = list(self._spans(text))
        cut = max(_end_of_whole_words(text, spans), _outside(spans, len(text) - _LONGEST_WORD))
        settled, self._open = hide_values(text[:cut], self._secrets), text[cut:]
        doubts = [start - cut for start, _ in spans if start >= cut]
        doubts += [found.end() for found in _MAY_OPEN_A_SECRET.finditer(self._open)]
        plain = self._open[: min(doubts, default=None)]
        plain = os.path.commonprefix([plain, hide_values(plain, ())])  # noqa: RUF071
        self._put((settled + plain)[self._shown :])
        self._shown = max(self._shown - len(settled), len(plain))

    def close(self) -> None:
        """The trial may have been killed in the middle of a secret."""
        text = self._open + self._decoder.decode(b"", final=True)
        spans = list(self._spans(text))
        if (start := _outside(spans, len(text))) < len(text) - _HARMLESS_OPENING:
            text = text[:start] + HIDDEN
        self._put(hide_values(text, self._secrets)[self._shown :])

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Of the known secrets, and of those that the end of `text` may be the start of."""
        for secret in self._secrets:
            start = -1
            while (start := text.find(secret, start + 1)) >= 0:
                yield start, start + len(secret)
            start = max(len(text) - len(secret), -1)
            while (start := text.find(secret[0], start + 1)) >= 0:
                if secret.startswith(text[start:]):
                    yield start, start + len(secret)

    def _put(self, text: str) -> None:
        with suppress(OSError):  # A full disk is the trial's to report.
            self._file.write(os.fsencode(text))
            self._file.flush()


def _end_of_whole_words(text: str, spans: list[tuple[int, int]]) -> int:
    """A known secret may have spaces, and counts as part of one word."""
    place = len(text)
    while words := _UP_TO_THE_LAST_WORD.match(text, 0, place):
        if (place := _outside(spans, words.end())) == words.end():
            return place
    return 0


def _outside(spans: list[tuple[int, int]], place: int) -> int:
    """The last place up to this one that is within none of them."""
    for start, end in sorted(spans, reverse=True):
        place = start if start < place < end else place
    return place
