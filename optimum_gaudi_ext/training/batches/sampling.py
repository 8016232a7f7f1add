"""Collates batches like those that a run will meet, without disturbing the run."""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

MAX_RECORDS = 100_000
STREAMED_RECORDS = 4_000
_SHUFFLED_BATCHES = 200


@contextmanager
def random_state_kept(collator: Any) -> Iterator[None]:
    """Collators draw random numbers, for masking, and the run must draw the same ones after us."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    attributes = getattr(collator, "__dict__", {})
    before = dict(attributes)  # A seeded collator makes its generator at the first batch.
    generators = (torch.Generator, np.random.Generator, random.Random)
    attributes.update({k: copy.deepcopy(v) for k, v in before.items() if isinstance(v, generators)})
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        attributes.clear()
        attributes.update(before)


def sample_batches(
    dataset: Any, collate: Callable[[Any], Any], batch_size: int, shuffled: bool
) -> Iterator[Any]:
    if isinstance(dataset, torch.utils.data.IterableDataset):
        stream = itertools.islice(dataset, STREAMED_RECORDS)
        while records := list(itertools.islice(stream, batch_size)):
            yield collate(records)
        return
    if isinstance(dataset, torch.utils.data.ConcatDataset):  # Its parts may not mix in a batch.
        for part in dataset.datasets:
            yield from sample_batches(part, collate, batch_size, shuffled)
        return
    for indices in _index_batches(len(dataset), batch_size, shuffled):
        yield collate([dataset[index] for index in indices])
    if len(dataset) > MAX_RECORDS:
        yield from (collate([dataset[index]]) for index in _longest_records(dataset))


def _index_batches(size: int, batch_size: int, shuffled: bool) -> Iterator[list[int]]:
    generator = random.Random(0)
    # A batch is as long as its longest row, so small data needs several shuffles to show that.
    passes = -(-_SHUFFLED_BATCHES * batch_size // max(size, 1)) if shuffled else 1
    for _ in range(passes):
        order = list(range(size))
        if shuffled or size > MAX_RECORDS:
            order = generator.sample(range(size), min(size, MAX_RECORDS))
        yield from (order[start : start + batch_size] for start in range(0, len(order), batch_size))


def _longest_records(dataset: Any) -> list[int]:
    """What a sample could miss. An Arrow table of `datasets` tells it without decoding them."""
    if not hasattr(dataset, "with_format"):
        return []
    longest = []
    for column in {"input_ids", "labels"} & set(dataset.column_names):
        parts = dataset.select_columns(column).with_format("arrow").iter(batch_size=10_000)
        chunks = (chunk for part in parts for chunk in part[column].chunks)
        if lengths := [c.value_lengths().to_numpy() for c in chunks if hasattr(c, "offsets")]:
            longest.append(int(np.concatenate(lengths).argmax()))
    return longest
