"""What a type of data file declares, and what its reader is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.files import decoding
from optimum_gaudi_ext.finetune.data.files.decoding import Note

# A record's place, such as "a.csv, line 3", and the record: a dict from column names to values.
Located = tuple[str, Any]


@dataclass(frozen=True)
class DataFile:
    path: Path
    text: Iterator[str]  # Unpacked and decoded, in parts of any length. A binary format has none.
    columns: Columns  # It tells which names a record may have, and which of them are needed.
    note: Note  # Tells the user something about the file.

    def lines(self) -> Iterator[str]:
        """The same text, a line at a time. Each ends with "\\n", but perhaps the last."""
        return decoding.lines(self.path, self.text)


@dataclass(frozen=True)
class FileFormat:
    names: tuple[str, ...]  # For messages.
    suffixes: tuple[str, ...]  # In lower case.
    read: Callable[[DataFile], Iterator[Located]]  # It raises `GaudiError` for a broken file.
    is_binary: bool = False  # Then `read` opens the path itself, which can't be compressed.
