"""Turns records into sequences of at most `length` tokens, each of which is learnt on its own."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimum_gaudi_ext.cli.data.chat import in_common, written
from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.data.records import Chat, Pair, Record, Text

# A sequence is its tokens, with two marks in bits that no vocabulary reaches.
Tokens = NDArray[np.int32]
FIRST, UNLEARNT = 1 << 30, 1 << 29

_PIECE_CHARACTERS = 100_000  # A tokenizer needs about a hundred times a text's size.
_BATCH_CHARACTERS = 200_000
_LAST_WORD_BOUNDARY = re.compile(r".*\S(?= \S)|.*\S(?=\n)", re.DOTALL)


@dataclass(frozen=True)
class _Job:
    """For a text, one piece, or none at its end. Else the whole, and what precedes each edge."""

    record: Record
    texts: list[str]


class Sequences:
    def __init__(self, data: Data, tokenizer: Any, length: int) -> None:
        self._data, self._tokenizer, self._length = data, tokenizer, length
        ends = (tokenizer.eos_token_id, tokenizer.sep_token_id)
        self._closing = [token for token in ends if token is not None][:1]
        opening = tokenizer("a")["input_ids"][:1]
        self._opening = opening if opening == [tokenizer.bos_token_id] else []

    def __iter__(self) -> Iterator[Tokens]:
        held, split = list(self._opening), False
        for record, tokens in self._tokenised():
            if not isinstance(record, Text):
                yield from self._with_prompts_unlearnt(record, *tokens)
                continue
            held += tokens[0] if tokens else self._closing
            end = len(held) - len(held) % self._length if tokens else len(held)
            for start in range(0, end, self._length):
                if len(piece := held[start : start + self._length]) > 1:
                    yield _marked(piece, [(0, len(piece))])
            split = split or len(held) > self._length or bool(tokens and end)
            held = held[end:]
            if not tokens:
                if split:
                    self._data.tally.count("split at --max_length, with nothing lost", record.where)
                held, split = list(self._opening), False

    def _with_prompts_unlearnt(
        self, record: Record, tokens: list[int], *before_edges: list[int]
    ) -> Iterator[Tokens]:
        # By what they share, since one token can span the edge of a prompt.
        edges = [in_common(tokens, before) for before in before_edges]
        if isinstance(record, Pair):  # A chat's template writes these tokens itself.
            tokens = [*self._opening, *tokens, *self._closing]
            edges = [len(self._opening) + edges[0], len(tokens)]
        sequence = _marked(tokens[: self._length], zip(edges[::2], edges[1::2], strict=True))
        tally, too_long = self._data.tally, len(tokens) > self._length
        if too_long:
            tally.longest = max(tally.longest, len(tokens))
        if (sequence & UNLEARNT).all():
            why = "the prompt fills --max_length" if too_long else "no token is left to learn"
            tally.count(f"skipped, as {why}", record.where)
            return
        if too_long:
            tally.count("cut short at --max_length", record.where)
        yield sequence

    def _tokenised(self) -> Iterator[tuple[Record, list[list[int]]]]:
        """In batches, which a tokenizer shares out among the cores."""
        jobs = itertools.chain.from_iterable(map(self._jobs, self._data))
        while batch := _take(jobs):
            texts = [text for job in batch for text in job.texts]
            options = {"add_special_tokens": False, "return_attention_mask": False}
            found = self._tokenizer(texts, verbose=False, **options)["input_ids"] if texts else []
            tokens = iter(found)
            for job in batch:
                yield job.record, [next(tokens) for _ in job.texts]

    def _jobs(self, record: Record) -> Iterator[_Job]:
        # What lies beyond this is cut in any case.
        most = max(_PIECE_CHARACTERS, 32 * self._length)
        if isinstance(record, Pair):
            yield _Job(record, [(record.prompt + record.completion)[:most], record.prompt[:most]])
        elif isinstance(record, Chat):
            text, spans = written(record, self._tokenizer)
            in_reach = itertools.takewhile(lambda span: span[0] < 32 * self._length, spans)
            text = text[:most]
            yield _Job(record, [text, *(text[:edge] for span in in_reach for edge in span)])
        else:
            yield from (_Job(record, [piece]) for piece in _pieces(record.parts))
            yield _Job(record, [])


def _marked(tokens: list[int], learnt: Iterable[tuple[int, int]]) -> Tokens:
    sequence = np.array(tokens, dtype=np.int32) | UNLEARNT
    for start, end in learnt:
        sequence[start:end] &= ~UNLEARNT
    sequence[:1] |= FIRST | UNLEARNT  # Nothing of its own record comes before it.
    return sequence


def _take(jobs: Iterator[_Job]) -> list[_Job]:
    batch, size = [], 0
    for job in jobs:
        batch.append(job)
        size += sum(map(len, job.texts)) + 50  # Each has a cost, however short.
        if size > _BATCH_CHARACTERS:
            break
    return batch


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cut between words where there are any, so that the tokens are those of the whole."""
    held = ""
    for part in parts:
        held += part
        while len(held) > _PIECE_CHARACTERS:
            boundary = _LAST_WORD_BOUNDARY.match(held, 0, _PIECE_CHARACTERS)
            cut = boundary.end() if boundary else _PIECE_CHARACTERS
            yield held[:cut]
            held = held[cut:]
    yield held
