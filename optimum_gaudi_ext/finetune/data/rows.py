"""Packs sequences into rows, which are kept in a temporary file so that memory stays flat."""

import hashlib
import itertools
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import Dataset

from optimum_gaudi_ext.finetune.data.sample import Sample
from optimum_gaudi_ext.finetune.data.tokens.sequences import (
    FIRST,
    UNLEARNT,
    Sequences,
    Tokens,
    apart,
)
from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL
from optimum_gaudi_ext.planning.messages import GaudiError

_OPEN_ROWS = 64  # How many rows wait for a sequence that fits their gap.

Row = dict[str, torch.Tensor]


class Rows(Dataset[Row]):
    """Unpadded. In each, `position_ids` start again from 0 where a sequence does."""

    def __init__(self, rows: Iterable[Tokens]) -> None:
        self._ends = array("q", [0])  # In bytes.
        self.sequences, digest = 0, hashlib.sha256()
        try:
            # It has no name, so even a killed job leaves nothing behind.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for row in rows:
                self._ends.append(self._ends[-1] + self._file.write(content := row.tobytes()))
                self.sequences += int(np.count_nonzero(row & FIRST))
                digest.update(content)
            self._file.flush()
        except OSError as error:
            raise GaudiError(
                f"The tokens can't be kept in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with room for 4 bytes a token."
            ) from error
        self.tokens, self.digest = self._ends[-1] // 4, digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Row:
        marked = torch.from_numpy(self.tokens_of(index).astype(np.int64))
        tokens, places = marked % UNLEARNT, torch.arange(len(marked))
        return {
            "input_ids": tokens,
            "labels": tokens.masked_fill(marked & UNLEARNT > 0, IGNORED_LABEL),
            "position_ids": places - (places * (marked & FIRST > 0)).cummax(0).values,
        }

    @property
    def longest(self) -> int:
        return int(np.diff(self._ends).max(initial=0)) // 4

    def unpacked(self) -> "Rows":
        """The same, with a row for each sequence."""
        rows = map(self.tokens_of, range(len(self)))
        return Rows(part for row in rows for part in apart(row))

    def tokens_of(self, index: int) -> Tokens:
        # Not mapped: each page that training had touched would count as the process's memory.
        start, end = self._ends[index], self._ends[index + 1]
        return np.frombuffer(os.pread(self._file.fileno(), end - start, start), np.int32)

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers that are not forked."""
        return {**vars(self), "_file": DupFd(self._file.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _file=os.fdopen(state["_file"].detach(), "rb"))


@dataclass(frozen=True)
class Corpus:
    rows: Rows
    held_out: Rows
    length: int
    endings: list[int]  # The tokens that replies end with.
    template: Any  # The chat template to save.
    summary: str


def pack(sequences: Iterable[Tokens], length: int) -> Rows:
    return Rows(_first_fit(sequences, length))


def pack_and_hold_out(source: Sequences, length: int) -> tuple[Rows, Rows]:
    sample = Sample(length, source.recipe)
    rows = pack(sample.the_others(source), length)
    if sample.is_trained_on:
        source.stats.note("All records are equal, so the held-out one is trained on too.")
    return rows, pack(sample, length)


def _first_fit(sequences: Iterable[Tokens], length: int) -> Iterator[Tokens]:
    rows: list[list[Tokens]] = []
    gaps: list[int] = []
    parts = (apart(joined) if len(joined) > length else [joined] for joined in sequences)
    for sequence in itertools.chain.from_iterable(parts):
        size = len(sequence)
        place = next((place for place, gap in enumerate(gaps) if gap >= size), len(gaps))
        if place == len(gaps):
            rows.append([])
            gaps.append(length)
        rows[place].append(sequence)
        gaps[place] -= size
        if len(rows) > _OPEN_ROWS:
            del gaps[0]
            yield np.concatenate(rows.pop(0))
    yield from map(np.concatenate, rows)


@dataclass(frozen=True)
class Collator:
    """Pads on the right, to `length` or else to the batch's longest row."""

    length: int | None
    positions: bool
    # Transformers and context parallelism only look for packed sequences where there is no mask.
    mask: bool = True

    def __call__(self, rows: list[Row]) -> Row:
        sizes = torch.tensor([len(row["input_ids"]) for row in rows])
        length = self.length or int(sizes.max())
        fillers = {"input_ids": 0, "labels": IGNORED_LABEL}
        if self.positions:
            fillers["position_ids"] = 0  # So each padding token is a sequence of its own.
        batch = {
            key: torch.stack(
                [pad(row[key], (0, length - len(row[key])), value=filler) for row in rows]
            )
            for key, filler in fillers.items()
        }
        if self.mask:
            batch["attention_mask"] = (torch.arange(length) < sizes[:, None]).long()
        return batch
