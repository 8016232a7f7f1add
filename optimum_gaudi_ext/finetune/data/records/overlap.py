"""Finds the training records that --eval_data repeats."""

import bisect
from array import array

from optimum_gaudi_ext.finetune.data.records.kinds import Record
from optimum_gaudi_ext.finetune.data.stats import DataStats

_BUCKETS = 4096  # Sorted arrays take 8 bytes a record, where a set would take 70.


class Overlap:
    """Is shown all of --eval_data first, as digests of 64 bits. A text may come in pieces."""

    def __init__(self, of_training: DataStats) -> None:
        self._stats = of_training
        self._digests = [array("Q") for _ in range(_BUCKETS)]
        self._counted: Record | None = None

    def evaluate_on(self, record: Record, digest: int) -> None:
        if not self.has(digest):
            bisect.insort(self._digests[digest % _BUCKETS], digest)

    def train_on(self, record: Record, digest: int) -> None:
        if record is not self._counted and self.has(digest):
            outcome = "found in --eval_data too, so the loss there is not a held-out one"
            self._stats.count(outcome, record.where)
            self._counted = record

    def has(self, digest: int) -> bool:
        bucket = self._digests[digest % _BUCKETS]
        place = bisect.bisect_left(bucket, digest)
        return place < len(bucket) and bucket[place] == digest
