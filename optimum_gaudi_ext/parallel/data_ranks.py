"""Shares the rows of each global batch out between data-parallel ranks, each row once."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DataRank:
    """One rank's place among the `size` ranks that get different rows."""

    rank: int
    size: int

    def real_rows(self, global_rows: int, batch_size: int) -> int:
        return min(max(global_rows - self.rank * batch_size, 0), batch_size)


class SharedBatches:
    """This rank's batches. Accelerate would fill the last ones with rows from the epoch's start.

    A rank that gets no row of the last batch must still take the step. It repeats one row, to
    which the trainer gives no weight.
    """

    def __init__(self, batches: Any, share: DataRank) -> None:
        self._batches, self._share = batches, share
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last

    @property
    def sampler(self) -> Any:  # Accelerate sets the epoch on it.
        return self._batches.sampler

    def __len__(self) -> int:
        whole, rest = divmod(len(self._batches), self._share.size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self._batches)
        for _ in range(len(self)):
            step = list(itertools.islice(batches, self._share.size))
            yield step[self._share.rank] if self._share.rank < len(step) else step[0][:1]
