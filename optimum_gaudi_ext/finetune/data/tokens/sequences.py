"""Turns records into sequences of at most `length` tokens, each of which is learnt on its own."""

import datetime
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from optimum_gaudi_ext.finetune.data.records.kinds import Chat, Pair, Record, Text
from optimum_gaudi_ext.finetune.data.stats import DataStats
from optimum_gaudi_ext.finetune.data.tokens.chat import ChatTokens, was_cut_too_soon
from optimum_gaudi_ext.finetune.data.tokens.chat_template import ChatTemplate, in_common
from optimum_gaudi_ext.finetune.data.tokens.turns import Spans

# A sequence is its tokens, with two marks in bits that no vocabulary reaches.
Tokens = NDArray[np.int32]
FIRST, UNLEARNT = 1 << 30, 1 << 29

_PIECE_CHARACTERS = 100_000  # A tokenizer needs about a hundred times a text's size.
_BATCH_CHARACTERS = 200_000
_LAST_WORD_BOUNDARY = re.compile(r".*\S(?= \S)|.*\S(?=\n)", re.DOTALL)


class Records(Protocol):
    stats: DataStats

    def __iter__(self) -> Iterator[Record]: ...


@dataclass(frozen=True)
class TokenizationOptions:
    """What else decides a run's rows, beside its data, tokenizer and length."""

    date: datetime.date = field(default_factory=datetime.date.today)  # For chat templates.
    stops: Collection[int] = ()  # The tokens at which the model stops generating.
    is_adapter: bool = False
    # A run that 0.1.0 began keeps its rows: the last are held out, and pieces don't overlap.
    first_release: bool = False
    # So does one that 0.2.0 began: its sample is drawn by the records' places.
    second_release: bool = False
    length: int | None = None  # That a resumed run began with,
    rows: str | None = None  # and the digest of its rows.


@dataclass(frozen=True)
class _Piece:
    """One piece of a text. Or else a prompt with its completion, and then without."""

    record: Record
    texts: list[str]


class Sequences:
    """Yields a piece of a text, or else all the sequences of one record, joined."""

    def __init__(
        self, data: Records, tokenizer: Any, length: int, recipe: TokenizationOptions | None = None
    ) -> None:
        self._data, self._tokenizer, self._length = data, tokenizer, length
        self.recipe = recipe = recipe or TokenizationOptions()
        self.stats = data.stats
        # They see all that is yielded.
        self.watchers: list[Callable[[Record, Tokens], object]] = []
        self._overlap = int(not recipe.first_release)
        self._most = max(_PIECE_CHARACTERS, 32 * length)  # Enough to fill a row, as a rule.
        self.template = ChatTemplate(tokenizer, recipe.date, data.stats.note)
        self._chats = ChatTokens(
            tokenizer, self.template, recipe.stops, recipe.is_adapter, self.stats
        )
        self.endings = self._chats.endings  # The tokens that replies have ended with so far.
        self.lengths: Counter[int] = Counter()  # Of the records so far, before they were cut.
        self.longest_text = 0
        ends = (tokenizer.eos_token_id, tokenizer.sep_token_id)
        self._closing = [token for token in ends if token is not None][:1]
        opening = tokenizer("a")["input_ids"][:1]
        self._opening = opening if opening == [tokenizer.bos_token_id] else []

    def __iter__(self) -> Iterator[Tokens]:
        for _, sequences in self.by_record():
            yield from sequences

    def by_record(self) -> Iterator[tuple[Record, Iterator[Tokens]]]:
        """Use up each record's sequences before asking for the next."""
        for record, sequences in self._by_record():
            yield record, self._watched(record, sequences)

    def _watched(self, record: Record, sequences: Iterator[Tokens]) -> Iterator[Tokens]:
        for sequence in sequences:
            for watcher in self.watchers:
                watcher(record, sequence)
            yield sequence

    def _by_record(self) -> Iterator[tuple[Record, Iterator[Tokens]]]:
        source: Iterable[Any] = self._data
        for kind, records in itertools.groupby(source, type):
            if kind is Chat:
                for chat in records:
                    yield (
                        chat,
                        self._cut(chat, self._chats.sequences(chat, self._length, self._most)),
                    )
                continue
            self.endings.update(self._closing if kind is Pair else ())
            for record, pieces in itertools.groupby(
                self._tokenised(records), key=lambda piece: piece[0]
            ):
                tokens = (part for _, parts in pieces for part in parts)
                if isinstance(record, Text):
                    yield record, self._split(record, tokens)
                elif isinstance(record, Pair):
                    yield record, self._cut(record, [self._pair(record, *tokens)])

    def _split(self, record: Text, pieces: Iterator[list[int]]) -> Iterator[Tokens]:
        """A sequence's first token is no target, so each opens with the last of the one before."""
        tokens = itertools.chain.from_iterable(self._with_marks(pieces))
        total, sequence = self._overlap, list(itertools.islice(tokens, self._length))
        while len(sequence) > 1:
            total += len(sequence) - self._overlap
            self.longest_text = max(self.longest_text, total)
            yield _marked(sequence, [(0, len(sequence))])
            kept = sequence[len(sequence) - self._overlap :]
            sequence = [*kept, *itertools.islice(tokens, self._length - len(kept))]
        self.lengths[total] += 1
        if total > self._length:
            self.stats.count("split at --max_length, with nothing lost", record.where)

    def _pair(self, pair: Pair, tokens: list[int], prompt: list[int]) -> tuple[list[int], Spans]:
        if was_cut_too_soon(tokens, len(pair.prompt) + len(pair.completion), self._most):
            tokens, prompt = self._encoded(self._texts_of(pair))
        opening, _, closing = self._with_marks([tokens])
        whole = [*opening, *tokens, *closing]
        # By what they share, since one token can span the edge of a prompt.
        return whole, [(len(opening) + in_common(tokens, prompt), len(whole))]

    def _with_marks(self, pieces: Iterable[list[int]]) -> Iterator[list[int]]:
        """The opening token, the pieces and the end token. A text may have its own already."""
        last: list[int] = []
        for number, piece in enumerate(pieces):
            if not number:
                yield [] if piece[:1] == self._opening else self._opening
            yield piece
            last = piece[-1:] or last
        yield [] if last == self._closing else self._closing

    def _cut(
        self, record: Record, sequences: Iterable[tuple[list[int], Spans]]
    ) -> Iterator[Tokens]:
        kept, longest, stats = [], 0, self.stats
        for tokens, spans in sequences:
            longest = max(longest, len(tokens))
            if not ((sequence := _marked(tokens[: self._length], spans)) & UNLEARNT).all():
                kept.append(sequence)
        self.lengths[longest] += 1
        if too_long := longest > self._length:
            stats.longest = max(stats.longest, longest)
        if not kept:
            why = "the prompt fills --max_length" if too_long else "no token is left to learn"
            stats.count(f"skipped, as {why}", record.where)
            return
        if too_long:
            stats.count("cut short at --max_length", record.where)
        if len(kept) > 1:
            why = "the template writes a reply differently once the chat goes on"
            stats.count(f"learnt in several sequences, as {why}", record.where)
        yield np.concatenate(kept)

    def _tokenised(
        self, records: Iterable[Text | Pair]
    ) -> Iterator[tuple[Record, list[list[int]]]]:
        """In batches, which a tokenizer shares out among the cores."""
        pieces = itertools.chain.from_iterable(map(self._pieces_of, records))
        while batch := _take(pieces):
            tokens = iter(self._encoded([text for piece in batch for text in piece.texts]))
            for piece in batch:
                yield piece.record, [next(tokens) for _ in piece.texts]

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False}
        tokens: list[list[int]] = self._tokenizer(texts, verbose=False, **options)["input_ids"]
        return tokens

    def _texts_of(self, pair: Pair) -> list[str]:
        return [
            self._trimmed(pair.prompt + pair.completion),
            self._trimmed(pair.prompt, last=False),
        ]

    def _pieces_of(self, record: Text | Pair) -> Iterator[_Piece]:
        if isinstance(record, Pair):
            yield _Piece(record, [text[: self._most] for text in self._texts_of(record)])
            return
        pieces = itertools.pairwise(itertools.chain(_pieces(record.parts), [""]))
        for number, (piece, following) in enumerate(pieces):
            yield _Piece(record, [self._trimmed(piece, first=not number, last=not following)])

    def _trimmed(self, text: str, first: bool = True, last: bool = True) -> str:
        """With no space outside its own opening and end tokens, such as a file's last newline."""
        opening, closing = self._tokenizer.bos_token, self._tokenizer.eos_token
        if first and opening and text.lstrip().startswith(opening):
            text = text.lstrip()
        return text.rstrip() if last and closing and text.rstrip().endswith(closing) else text


def apart(tokens: Tokens) -> list[Tokens]:
    """The sequences that were joined."""
    return np.split(tokens, np.flatnonzero(tokens & FIRST)[1:])


def digest_of(tokens: Tokens) -> int:
    """The same for records that differ only in how they are written, or in what is learnt."""
    return xxhash.xxh3_64_intdigest((tokens % UNLEARNT).tobytes())


def _marked(tokens: list[int], learnt: Iterable[tuple[int, int]]) -> Tokens:
    sequence = np.array(tokens, dtype=np.int32) | UNLEARNT
    for start, end in learnt:
        sequence[start:end] &= ~UNLEARNT
    sequence[:1] |= FIRST | UNLEARNT  # Nothing of its own record comes before it.
    return sequence


def _take(pieces: Iterator[_Piece]) -> list[_Piece]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += sum(map(len, piece.texts)) + 50  # Each has a cost, however short.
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
