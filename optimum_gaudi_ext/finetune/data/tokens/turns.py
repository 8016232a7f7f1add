"""Joins the sequences of a chat whose template writes a reply differently once it has gone on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from optimum_gaudi_ext.finetune.data.tokens.chat_template import in_common

Spans = list[tuple[int, int]]  # Where each run of learnt tokens starts and ends.

_MOST_COST = 3


@dataclass
class Turn:
    """Replies that can share a sequence, each after the very prompt that inference gives it."""

    tokens: Sequence[int]
    spans: Spans
    prompt: str  # Of the first.
    first: int  # Which messages they are.
    last: int
    end: int  # Of the token that closes the last.
    history: int = 0  # How many tokens repeat the turns before. 0 if that is not known.


def is_cheap(turns: list[Turn]) -> bool:
    return sum(len(turn.tokens) for turn in turns) <= _MOST_COST * len(turns[-1].tokens)


def grouped(turns: list[Turn], length: int) -> list[list[Turn]]:
    """In groups as small as the cost allows, each of which fits a row."""
    as_written, whole = len(turns[-1].tokens), _size(turns)
    # The reasoning that the template drops may alone be more than that, and must be learnt.
    allowed = _MOST_COST * as_written if whole <= _MOST_COST * as_written else 2 * whole
    for most in range(1, len(turns) + 1):
        groups = list(_groups(turns, most, length))
        if sum(map(_size, groups)) <= allowed:
            break
    return groups


def joined(group: list[Turn]) -> tuple[list[int], Spans]:
    """After the first turn's history, each reply stays as it is learnt."""
    tokens, spans, end = list(group[0].tokens), list(group[0].spans), group[0].end
    for turn in group[1:]:
        new, shift = list(turn.tokens[turn.history :]), end - turn.history
        shared = end + in_common(tokens[end:], new)
        spans[-1] = (spans[-1][0], min(shared, turn.spans[0][0] + shift))
        spans += [(start + shift, stop + shift) for start, stop in turn.spans]
        tokens[end:], end = new, turn.end + shift
    return tokens, spans


def _groups(turns: list[Turn], most: int, length: int) -> Iterator[list[Turn]]:
    group, end = turns[:1], turns[0].end
    for turn in turns[1:]:
        if not turn.history or len(group) == most or end + len(turn.tokens) - turn.history > length:
            yield group
            group, end = [], turn.history
        group.append(turn)
        end += turn.end - turn.history
    yield group


def _size(group: list[Turn]) -> int:
    between = sum(turn.end for turn in group[:-1]) - sum(turn.history for turn in group[1:])
    return between + len(group[-1].tokens)
