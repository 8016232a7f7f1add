"""Shares the records of each global batch out between data-parallel ranks, each once."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

from optimum_gaudi_ext.parallel.global_batch import GlobalBatch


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
    With `step_rows` that are no multiple of all ranks' batch, each step ends in such a short batch.
    """

    def __init__(
        self, batches: Any, share: DataRank, fills: Callable[[], bool], step_rows: int | None = None
    ) -> None:
        self._batches, self._share, self._fills = batches, share, fills
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        batch_rows = self.batch_size * share.size
        self._whole = GlobalBatch(step_rows or batch_rows, batch_rows)

    @property
    def sampler(self) -> Any:  # Accelerate sets the epoch on it.
        return self._batches.sampler

    def __len__(self) -> int:
        return self._whole.batches_of(len(self.sampler), self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        order, (rank, ranks), size = iter(self.sampler), astuple(self._share), self.batch_size
        first: list[int] = []
        for start, end in itertools.pairwise(map(self._whole.rows_in, range(len(self) + 1))):
            batch = list(itertools.islice(order, end - start))
            first = first or list(batch)
            if self._fills():
                batch += itertools.islice(itertools.cycle(first), ranks * size - len(batch))
            yield batch[rank * size : (rank + 1) * size] or batch[:1]
