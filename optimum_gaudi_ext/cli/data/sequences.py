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
    """One piece of a text. Or else the whole record, then what precedes each edge of a prompt."""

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
        for record, jobs in itertools.groupby(self._tokenised(), key=lambda job: job[0]):
            tokens = (part for _, parts in jobs for part in parts)
            if isinstance(record, Text):
                yield from self._split(record, tokens)
            else:
                yield from self._with_prompts_unlearnt(record, *tokens)

    def _split(self, record: Text, pieces: Iterator[list[int]]) -> Iterator[Tokens]:
        tokens = itertools.chain(
            self._opening, itertools.chain.from_iterable(pieces), self._closing
        )
        count = 0
        while len(sequence := list(itertools.islice(tokens, self._length))) > 1:
            yield _marked(sequence, [(0, len(sequence))])
            count += 1
        if count > 1:
            self._data.tally.count("split at --max_length, with nothing lost", record.where)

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
            tokens = iter(self._tokenizer(texts, verbose=False, **options)["input_ids"])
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
