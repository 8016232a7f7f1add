"""Plumbing that several commands share."""

import argparse
import os
from pathlib import Path
from typing import NoReturn
from uuid import uuid4

from optimum_gaudi_ext.planning.secrets import hide

_BOOLEANS = {  # The words that `HfArgumentParser` takes.
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes the words that it refuses."""
        super().error(hide(message, message.split()))


def parse_bool(word: str) -> bool | None:
    """None if the word is neither true nor false."""
    return _BOOLEANS.get(word.lower())


def write_atomically(file: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, even if we are killed, or others write too."""
    temporary = file.with_name(f".gaudi-{uuid4().hex}.tmp")
    with temporary.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())  # Or a power cut could leave an empty file under the name.
    temporary.replace(file)
