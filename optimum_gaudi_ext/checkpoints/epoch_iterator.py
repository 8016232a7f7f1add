"""One pass over the training data, which can be brought back to any batch.

It notes the generators' states where the pass began and where the newest batch was fetched. The
first fixes the order and the workers' seeds. The second is needed because Accelerate's loaders
fetch one batch ahead.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from accelerate import skip_first_batches
from torch.utils.data import IterableDataset

from optimum_gaudi_ext.checkpoints.generators import Generators, Stream, to_plain
from optimum_gaudi_ext.checkpoints.workers import Workers, start_workers


class EpochIterator:
    def __init__(self, loader: Any, number: int, generators: Generators, workers: Workers) -> None:
        self._loader, self.number = loader, number
        self._generators, self._workers = generators, workers
        self._streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._stream: Stream | None = None
        self.batches = 0
        self.source: Iterator[Any] | None = None

    def begin(self) -> None:
        self._starts_workers = self._workers.ready(self._loader, used_before=self.number > 0)
        self._first = self._newest = self._generators.read()

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        assert self.source is not None
        self._newest = self._generators.read()
        # A stream's next row can depend on all its earlier draws, so dropout's must not mix in.
        with self._stream.drawn_from() if self._stream else contextlib.nullcontext():
            batch = next(self.source)
        self.batches += 1
        if self._streams and not self._stream:
            self._stream = Stream()
        return batch

    @property
    def is_used_up(self) -> bool:
        try:
            return self.batches >= len(self._loader)
        except TypeError:
            return False

    def position(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "starts_workers": self._starts_workers,
            "first": to_plain(self._first),
            "newest": to_plain(self._newest),
            "stream_drew": bool(self._stream and self._stream.used_rng),
        }

    def go_to(self, position: dict[str, Any], fetches_on: bool) -> None:
        """Fetch again what leads up to `position`. The generators are left for the caller."""
        self._starts_workers, self._first = position["starts_workers"], position["first"]
        self.batches, self._newest = position["batches"], position["newest"]
        self.source = iter(())
        if not fetches_on or self.is_used_up:
            return
        _set_epoch(self._loader, self.number)
        self.batches = self._skippable(position["batches"])
        loader = skip_first_batches(self._loader, self.batches) if self.batches else self._loader
        if not self._starts_workers:
            start_workers(loader)
        _set_epoch(loader, self.number)
        self._generators.write(self._first)
        self.source = iter(loader)
        with contextlib.suppress(StopIteration):
            while self.batches < position["batches"]:
                if self.batches == position["batches"] - 1 > 0 and position["newest"]:
                    self._generators.write(position["newest"])
                next(self)

    def _skippable(self, batches: int) -> int:
        """How many need not be loaded: none, if loading them moves a stream or a worker on."""
        workers = getattr(self._loader, "num_workers", None)
        if self._streams or workers is None or self._workers.used_rng:
            return 0
        skipped = max(batches - 2, 0)
        return skipped - skipped % max(workers, 1)  # Each batch goes to the same worker as before.


def _set_epoch(loader: Any, epoch: int) -> None:
    while loader is not None:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        loader = getattr(loader, "batch_sampler", None)
