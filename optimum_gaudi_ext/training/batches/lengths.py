"""Chooses the padded lengths that waste the least."""

from collections import Counter
from collections.abc import Iterable

import numpy as np


def choose_lengths(batch_lengths: Iterable[int], limit: int) -> list[int]:
    """At most `limit` lengths, the longest among them, such that rounding up pads the least."""
    counts = Counter(batch_lengths)
    lengths = sorted(counts)
    if len(lengths) <= limit:
        return lengths
    shorter = np.concatenate([[0], np.cumsum([counts[length] for length in lengths])])

    # cost[end]: the fewest tokens that the first `end` lengths take, in the buckets used so far.
    cost = np.full(len(lengths) + 1, np.inf)
    cost[0] = 0
    starts = np.zeros((limit, len(lengths) + 1), dtype=int)
    for bucket in range(limit):
        for end in range(len(lengths), 0, -1):  # Downwards, so `cost[:end]` is still the old one.
            options = cost[:end] + (shorter[end] - shorter[:end]) * lengths[end - 1]
            starts[bucket, end] = options.argmin()
            cost[end] = options.min()

    chosen, end = [], len(lengths)
    for bucket in reversed(range(limit)):
        if end > 0:
            chosen.append(lengths[end - 1])
            end = starts[bucket, end]
    return chosen[::-1]
