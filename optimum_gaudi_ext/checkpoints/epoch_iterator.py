"""One pass over the training data, which can be brought back to any batch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import skip_first_batches
from torch.utils.data import IterableDataset

from optimum_gaudi_ext.checkpoints.generators import Generators, Stream, to_plain
from optimum_gaudi_ext.checkpoints.record import Feed
from optimum_gaudi_ext.checkpoints.workers import Workers, start_workers


class EpochIterator:
    """The loop takes its batches from this, so it counts them however they are taken."""

    source: Iterator[Any] | None = None
    each: Callable[[Any], Any]  # What the trainer makes of a batch on its way out.

    def __init__(self, loader: Any, number: int, generators: Generators, workers: Workers) -> None:
        self.loader, self.number = loader, number
        self._generators, self._workers = generators, workers
        self._streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._stream: Stream | None = None

    def begin(self, skipped: int) -> None:
        """The Trainer skips batches itself, for a checkpoint that has no position."""
        starts_workers = self._workers.ready(self.loader, used_before=self.number > 0)
        states = self._generators.read()
        self.begin_at(Feed(skipped, starts_workers, states, states))

    def begin_at(self, feed: Feed) -> None:
        self._begun, self.batches, self._newest = feed, feed.batches, feed.newest

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        return self.each(self._fetch())

    def _fetch(self) -> Any:
        assert self.source is not None
        self._newest = self._generators.read()
        # A stream's next record can depend on all its earlier draws, so dropout's must not mix in.
        with self._stream.drawn_from() if self._stream else contextlib.nullcontext():
            batch = next(self.source)
        self.batches += 1
        if self._streams and not self._stream:
            self._stream = Stream()
        return batch

    @property
    def is_used_up(self) -> bool:
        try:
            return self.batches >= len(self.loader)
        except TypeError:
            return False

    def feed(self) -> Feed:
        begun = self._begun
        drew = self._stream.used_rng if self._stream else begun.stream_drew
        first, newest = to_plain(begun.first), to_plain(self._newest)
        return Feed(self.batches, begun.starts_workers, first, newest, drew)

    def rewind(self) -> None:
        """Put the generators where the epoch began, so that a loader repeats its order."""
        self._generators.write(self._begun.first)

    def fetch_again(self) -> None:
        """What leads up to where it began. The generators are left for the caller."""
        begun = self._begun
        _set_epoch(self.loader, self.number)
        self.batches = self._skippable(begun.batches)
        loader = skip_first_batches(self.loader, self.batches) if self.batches else self.loader
        if not begun.starts_workers:
            start_workers(loader)
        _set_epoch(loader, self.number)
        self.rewind()
        self.source = iter(loader)
        with contextlib.suppress(StopIteration):
            while self.batches < begun.batches:
                if self.batches == begun.batches - 1 > 0 and begun.newest:
                    self._generators.write(begun.newest)
                self._fetch()

    def go_on_with(self, resumed: Iterator[Any]) -> None:
        """A subclass's own, made after `rewind`. Its order is fixed only at its first batch."""
        self.source = itertools.chain(list(itertools.islice(resumed, 1)), resumed)

    def _skippable(self, batches: int) -> int:
        """How many need not be loaded: none, if loading them moves a stream or a worker on."""
        workers = getattr(self.loader, "num_workers", None)
        if self._streams or workers is None or self._workers.used_rng:
            return 0
        skipped = max(batches - 2, 0)
        return skipped - skipped % max(workers, 1)  # Each batch goes to the same worker as before.


def _set_epoch(loader: Any, epoch: int) -> None:
    while loader is not None:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        loader = getattr(loader, "batch_sampler", None)
