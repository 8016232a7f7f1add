"""How the rows of an optimizer step fall into micro-batches."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class GlobalBatch:
    """Both sizes are of all ranks together. A step's last batch has the rows that are left."""

    step_rows: int
    batch_rows: int

    @classmethod
    def shared(cls, step_rows: int, ranks: int, most: int) -> "GlobalBatch":
        """With at most `most` rows in a rank's batch, and equal batches if the ranks allow it."""
        share = math.ceil(step_rows / ranks)
        if step_rows % ranks:
            size = math.ceil(share / math.ceil(share / most))
        else:
            size = next(size for size in range(most, 0, -1) if not share % size)
        return cls(step_rows, size * ranks)

    @property
    def accumulation(self) -> int:
        return math.ceil(self.step_rows / self.batch_rows)

    @property
    def is_even(self) -> bool:
        return not self.step_rows % self.batch_rows

    def rows_in(self, batches: int) -> int:
        """In an epoch's first so many, if the data lasts."""
        steps, rest = divmod(batches, self.accumulation)
        return steps * self.step_rows + rest * self.batch_rows

    def batches_of(self, rows: int, drop_last: bool = False) -> int:
        steps, rest = divmod(rows, self.step_rows)
        whole, short = divmod(rest, self.batch_rows)
        return steps * self.accumulation + whole + (short > 0 and not drop_last)
