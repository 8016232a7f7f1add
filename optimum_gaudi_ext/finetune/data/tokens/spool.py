"""Keeps the records of a pipe in a temporary file, so that they can be read twice."""

import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from optimum_gaudi_ext.finetune.data.records.kinds import Record, Text
from optimum_gaudi_ext.finetune.data.tokens.sequences import Records
from optimum_gaudi_ext.planning.messages import GaudiError


class Spool:
    """Use up one iterator before making the next."""

    def __init__(self, data: Records) -> None:
        self.stats = data.stats
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for record in data:
                if isinstance(record, Text):  # It may be a whole file.
                    self._write(replace(record, parts=()))
                    for part in record.parts:
                        self._write(part)
                    self._write(None)
                else:
                    self._write(record)
            self._write(None)
            self._file.flush()
        except OSError as error:
            raise GaudiError(
                f"The piped data can't be kept in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with room for it, or pass --max_length."
            ) from error

    def __iter__(self) -> Iterator[Record]:
        self._file.seek(0)
        for record in self._items():
            parts = self._items() if isinstance(record, Text) else None
            yield record if parts is None else replace(record, parts=parts)
            for _ in parts or ():  # Those that the reader has left.
                pass

    def _write(self, item: object) -> None:
        pickle.dump(item, self._file)

    def _items(self) -> Iterator[Any]:
        return iter(lambda: pickle.load(self._file), None)
