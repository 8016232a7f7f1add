"""Shares the records of each global batch out between data-parallel ranks, each once."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any


@dataclass(frozen=True)
class DataRank:
    """One rank's place among the `size` ranks that get different records."""

    rank: int
    size: int

    def real_rows(self, global_rows: int, batch_size: int) -> int:
        return min(max(global_rows - self.rank * batch_size, 0), batch_size)


class SharedBatches:
    """This rank's batches. Accelerate would fill the last ones from the epoch's start.

    A rank that gets no record of the last batch must still take the step. It repeats one, to which
    the trainer gives no weight. If the trainer turns out to have no say in that, `fills` is true.
    """

    def __init__(self, batches: Any, share: DataRank, fills: Callable[[], bool]) -> None:
        self._batches, self._share, self._fills = batches, share, fills
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last

    @property
    def sampler(self) -> Any:  # Accelerate sets the epoch on it.
        return self._batches.sampler

    def __len__(self) -> int:
        whole, rest = divmod(len(self._batches), self._share.size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        batches, (rank, ranks), size = iter(self._batches), astuple(self._share), self.batch_size
        first: list[int] = []
        for _ in range(len(self)):
            step = [index for batch in itertools.islice(batches, ranks) for index in batch]
            first = first or list(step)
            if self._fills():
                step += itertools.islice(itertools.cycle(first), ranks * size - len(step))
            yield step[rank * size : (rank + 1) * size] or step[:1]
