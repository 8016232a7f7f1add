"""Writes a file at one instant. It needs no torch, so every command can use it."""

import os
from pathlib import Path
from uuid import uuid4


def write_atomically(file: Path, content: bytes, draft: str | None = None) -> None:
    """A reader finds the old file or the new one, even if we are killed, or others write too."""
    temporary = file.with_name(draft or f".gaudi-{uuid4().hex}.tmp")
    with temporary.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())  # Or a power cut could leave an empty file under the name.
    temporary.replace(file)
