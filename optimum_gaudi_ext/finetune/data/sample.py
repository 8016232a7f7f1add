"""Draws the held-out sample from a stream of sequences, with equal ones on one side."""

import heapq
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from optimum_gaudi_ext.finetune.data.tokens.sequences import TokenizationOptions, Tokens, digest_of

_MOST_ROWS = 64


@dataclass
class _Copies:
    tokens: Tokens
    place: int  # Of the first.
    count: int = 0

    def __iter__(self) -> Iterator[Tokens]:
        return itertools.repeat(self.tokens, self.count)


class Sample:
    """A tenth of the tokens, at most 64 rows' worth, at least one record.

    Each sequence has a key, and those with the highest are held out. The key is a hash, so equal
    records share it, and runs with another --seed can be compared by their held-out loss.
    """

    def __init__(self, length: int, recipe: TokenizationOptions) -> None:
        self._most, self._recipe = _MOST_ROWS * length, recipe
        self._generator = random.Random(0)
        self._held: dict[float, _Copies] = {}
        self.is_trained_on = False  # Only if the data has one record, several times.

    def __iter__(self) -> Iterator[Tokens]:
        """Once `the_others` is used up."""
        return itertools.chain(*sorted(self._held.values(), key=lambda copies: copies.place))

    def the_others(self, sequences: Iterable[Tokens]) -> Iterator[Tokens]:
        keys: list[float] = []  # A heap.
        total, held, lowest = 0, 0, -1.0
        for place, sequence in enumerate(sequences):
            total += len(sequence)
            if (key := self._key(place, sequence)) <= lowest:
                yield sequence  # Or the last short records would fill the gap that is left.
                continue
            if key not in self._held:
                self._held[key] = _Copies(sequence, place)
                heapq.heappush(keys, key)
                held += len(sequence)
            self._held[key].count += 1
            while len(keys) > 1 and held > self._most:
                copies = self._held.pop(lowest := heapq.heappop(keys))
                held -= len(copies.tokens)
                yield from copies
        if lowest < 0 and len(keys) == 1 and (only := self._held[keys[0]]).count > 1:
            yield from itertools.islice(only, 1, None)
            only.count, self.is_trained_on = 1, True
        for key in sorted({*keys} - self._within(min(total // 10, self._most))):
            yield from self._held.pop(key)

    def _key(self, place: int, sequence: Tokens) -> float:
        if self._recipe.first_release:
            return place
        if self._recipe.second_release:
            return self._generator.random()
        return digest_of(sequence)

    def _within(self, room: int) -> set[float]:
        """A record that is repeated too often to fit is passed over, with all of its copies."""
        keys, chosen = sorted(self._held, reverse=True), set()
        for key in keys:
            copies = self._held[key]
            if (size := copies.count * len(copies.tokens)) <= room:
                chosen.add(key)
                room -= size
            elif copies.count == 1:
                break
        return chosen or {*sorted(keys, key=lambda key: self._held[key].count)[:1]}
