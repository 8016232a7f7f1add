"""Loader workers: they outlast a SIGTERM, and tell whether they draw random numbers."""

import functools
import os
import signal
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from optimum_gaudi_ext.checkpoints.generators import Generators, sampler_of, to_plain

_USED_RNG, _NEEDED = 0, 1


class Workers:
    """What all the workers of one trainer share with it."""

    def __init__(self) -> None:
        self._flags = torch.zeros(2, dtype=torch.bool, device="cpu")

    @property
    def used_rng(self) -> bool:
        return bool(self._flags[_USED_RNG])

    def set_used_rng(self, used_rng: bool) -> None:
        self._flags[_USED_RNG] = used_rng

    def set_needed(self, needed: bool) -> None:
        """While true they ignore SIGTERM, which schedulers send to the whole process group."""
        self._flags[_NEEDED] = needed

    def watch(self, loader: Any) -> None:
        plain = _with_workers(loader)
        if plain is not None and not isinstance(plain.collate_fn, _Watch):
            self._flags.share_memory_()
            watch = _Watch(plain.collate_fn, self._flags)
            plain.collate_fn = watch
            plain.worker_init_fn = functools.partial(watch.start, plain.worker_init_fn)

    def ready(self, loader: Any, used_before: bool) -> bool:
        """Make persistent workers alike in a resumed run and an unbroken one, before a pass.

        Returns whether this pass starts workers, for which torch draws a seed.
        """
        plain = _with_workers(loader)
        if plain is None or not plain.persistent_workers:
            return True
        if self.used_rng:  # No checkpoint could hold their generators.
            plain._iterator = None
        elif used_before:
            start_workers(loader)
        return plain._iterator is None


def start_workers(loader: Any) -> None:
    """Start persistent workers, with no trace in the generators."""
    plain = _with_workers(loader)
    if plain is not None and plain.persistent_workers and plain._iterator is None:
        with Generators(sampler=sampler_of(plain)).kept():
            iter(plain)


def catch_up(loader: Any, passes: int) -> None:
    """A loader with persistent workers is kept, so its sampler moves on with each evaluation."""
    plain = _with_workers(loader)
    if plain is not None and plain.persistent_workers and not isinstance(plain.collate_fn, _Watch):
        sampler = sampler_of(plain)
        with Generators().kept():
            for _ in range(passes if getattr(sampler, "generator", None) else 0):
                list(sampler)


def _with_workers(loader: Any) -> DataLoader[Any] | None:
    plain = getattr(loader, "base_dataloader", loader)
    return plain if isinstance(plain, DataLoader) and plain.num_workers else None


class _Watch:
    """Runs in a worker."""

    def __init__(self, collate: Callable[[Any], Any], flags: torch.Tensor) -> None:
        self._collate, self._flags = collate, flags
        self._generators: Generators | None = None

    def start(self, own_start: Callable[[int], None] | None, worker: int) -> None:
        signal.signal(signal.SIGTERM, self._end_unless_needed)
        if own_start:
            own_start(worker)
        dataset = getattr(get_worker_info(), "dataset", None)
        self._generators = Generators(collator=self._collate, dataset=dataset)
        self._first_states = to_plain(self._generators.read())

    def _end_unless_needed(self, *_: Any) -> None:
        if not self._flags[_NEEDED]:  # At exit, Python ends its workers this way and waits.
            os._exit(0)

    def __call__(self, records: Any) -> Any:
        batch = self._collate(records)
        if self._generators and not self._flags[_USED_RNG]:  # noqa: SIM102
            if to_plain(self._generators.read()) != self._first_states:
                self._flags[_USED_RNG] = True
        return batch
