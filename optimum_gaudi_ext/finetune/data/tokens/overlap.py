"""Finds by their tokens the training records that --eval_data repeats, however they are written."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from optimum_gaudi_ext.finetune.data.records.kinds import Record, Text
from optimum_gaudi_ext.finetune.data.records.overlap import Overlap
from optimum_gaudi_ext.finetune.data.stats import DataStats
from optimum_gaudi_ext.finetune.data.tokens.sequences import UNLEARNT, Tokens, digest_of

_WINDOW = 32
_FACTORS = np.random.default_rng(0).integers(2**64, size=_WINDOW, dtype=np.uint64)
_ONE_IN_EIGHT = 2**61


class TokenOverlap:
    """Is shown all of --eval_data first.

    An excerpt of a long text is split at other places than the text. So for those, a sample of all
    the windows of 32 tokens is compared too.
    """

    def __init__(self, of_training: DataStats, length: int) -> None:
        self._overlap, self._length = Overlap(of_training), length
        self._last: Record | None = None

    def evaluate_on(self, record: Record, tokens: Tokens) -> None:
        for digest in (digest_of(tokens), *(_windows(tokens) if isinstance(record, Text) else ())):
            self._overlap.evaluate_on(record, digest)

    def train_on(self, record: Record, tokens: Tokens) -> None:
        is_whole, is_full = record is not self._last, len(tokens) == self._length
        self._last = record
        if is_whole or is_full:  # A text's last piece may be a full stop and the end token.
            self._overlap.train_on(record, digest_of(tokens))
        if isinstance(record, Text) and (is_full or not is_whole):
            known = list(filter(self._overlap.has, windows := _windows(tokens)))
            if 2 * len(known) > len(windows):  # Fewer may be a heading that all texts have.
                self._overlap.train_on(record, known[0])


def _windows(tokens: Tokens) -> list[int]:
    if len(tokens) < _WINDOW:
        return []
    digests = sliding_window_view((tokens % UNLEARNT).astype(np.uint64), _WINDOW) @ _FACTORS
    sample: list[int] = digests[digests < _ONE_IN_EIGHT].tolist()
    return sample
