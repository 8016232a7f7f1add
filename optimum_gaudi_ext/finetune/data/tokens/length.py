"""The length of a row where no --max_length is given."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from optimum_gaudi_ext.finetune.data.records.kinds import Chat, Record, Text
from optimum_gaudi_ext.finetune.data.stats import DataStats
from optimum_gaudi_ext.finetune.data.tokens.sequences import Records, Sequences, apart
from optimum_gaudi_ext.planning.messages import GaudiError

_USUAL = 4096
_LONGEST = 2**20  # For a model that names no limit, or a higher one.
_STEP = 128
_LEAST_ROWS = 100  # Of a long text, which loses no token by being split.
_MANY_REPLIES = 50
_OUTLIER = 4  # Times the usual length, and times what 99% of the records need.


def longest_allowed(positions: int | None) -> int:
    """For plain text. Only a record that can't be split gets more."""
    return min(positions or _USUAL, _USUAL)


def length_for(
    parts: Iterable[Iterable[Record]],
    positions: int | None,
    tokenised: Callable[[Records, int], Sequences],
) -> int:
    """Enough for the longest record. Stops where that takes a choice that only the user has."""
    limit, needed = min(positions or _LONGEST, _LONGEST), 1
    for records in parts:
        survey = _Survey(records, longest_allowed(positions))
        survey.read(tokenised(survey, limit), limit)
        survey.refuse_an_outlier()
        needed = max(needed, survey.for_text, survey.longest)
    return min(math.ceil(needed / _STEP) * _STEP, limit)


class _Survey:
    """The records of one --data, without the plain text that can no longer change the length."""

    def __init__(self, records: Iterable[Record], most_for_text: int) -> None:
        self._records, self._most_for_text = records, most_for_text
        self.stats = DataStats()  # The remarks are for the length that is chosen in the end.
        self.for_text = self.longest = 0
        self._where = ""
        self._probe: Chat | None = None
        self._lengths: Counter[int] = Counter()  # Of those that can't be split.

    def __iter__(self) -> Iterator[Record]:
        for record in self._records:
            self.stats.records += 1
            if isinstance(record, Chat):
                yield from self._probes(record)
            if not isinstance(record, Text):
                yield record
            elif self._wants_text():
                yield replace(record, parts=itertools.takewhile(self._wants_text, record.parts))

    def _probes(self, chat: Chat) -> Iterator[Chat]:
        """Each reply costs a pass over the chat, and a few of them can show that it is too long."""
        count = _MANY_REPLIES
        while count < len(chat.replies):
            index = chat.replies[count]
            self._probe = replace(chat, messages=chat.messages[: index + 1], replies=[index])
            yield self._probe
            count = min(2 * count, max(len(chat.replies) - 1, count + 1))

    def _wants_text(self, _: str = "") -> bool:
        return self.for_text <= max(self._most_for_text - _STEP, 0)

    def read(self, source: Sequences, limit: int) -> None:
        tokens = 0
        for record, sequences in source.by_record():
            for joined in sequences:
                tokens += len(joined)
                shares = (source.longest_text, tokens // _LEAST_ROWS, self._most_for_text)
                self.for_text = min(shares)
                if not isinstance(record, Text) and record is not self._probe:
                    self._lengths[length := max(map(len, apart(joined)))] += 1
                    if length > self.longest:
                        self.longest, self._where = length, record.where
            if self.stats.longest:
                raise GaudiError(
                    f"{record.where}: this record is longer than the {limit:,} tokens that a row "
                    "of this model can have, so its reply would be cut. Shorten it, or pass "
                    f"--max_length {limit} to cut such records."
                )

    def refuse_an_outlier(self) -> None:
        """Every row would have its length, and with that its memory and its few steps."""
        enough = max(self.longest // _OUTLIER, _USUAL)
        count = sum(count for length, count in self._lengths.items() if length > enough)
        if self.longest > _OUTLIER * _USUAL and 100 * count <= self.stats.records:
            usual = max((length for length in self._lengths if length <= enough), default=1)
            short = math.ceil(max(usual, self.for_text) / _STEP) * _STEP
            raise GaudiError(
                f"{self._where}: this record has {self.longest:,} tokens, and all but {count:,} of "
                f"the {self.stats.records:,} fit in {short:,}. Pass --max_length {self.longest} to "
                f"give every row that length, or --max_length {short} to cut the longer ones."
            )
