"""The length of a row where no --max_length is given."""

import math
from collections.abc import Callable, Iterable

from optimum_gaudi_ext.cli.data.sequences import Sequences, Tokens

CAP = 4096
_STEP = 128
_LEAST_ROWS = 100  # Of a long text, which loses no token by being split.


def longest_allowed(positions: int | None) -> int:
    return min(positions or CAP, CAP)


def length_for(
    sources: Iterable[Sequences], most: int, read: Callable[[Sequences], Iterable[Tokens]]
) -> int:
    """Enough for the longest record. The sources must cut at `most`."""
    needed = 0
    for source in sources:
        tokens = 0
        for sequence in read(source):
            tokens += len(sequence)
            for_text = min(source.longest_text, tokens // _LEAST_ROWS)
            needed = max(needed, source.longest_record, for_text)
            if needed > most - _STEP:
                return most
        needed = max(needed, source.longest_record)  # The last records may have been skipped.
    return min(max(math.ceil(needed / _STEP), 1) * _STEP, most)
