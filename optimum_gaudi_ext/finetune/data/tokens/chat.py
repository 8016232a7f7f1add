"""Turns a chat into tokens, with each reply after the very prompt that inference would give it."""

import bisect
import functools
import itertools
import re
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from optimum_gaudi_ext.finetune.data.records.kinds import Chat
from optimum_gaudi_ext.finetune.data.records.messages import Message
from optimum_gaudi_ext.finetune.data.stats import DataStats
from optimum_gaudi_ext.finetune.data.tokens.chat_check import closing_of
from optimum_gaudi_ext.finetune.data.tokens.chat_template import ChatTemplate, in_common
from optimum_gaudi_ext.finetune.data.tokens.control_tokens import ControlTokens, any_of
from optimum_gaudi_ext.finetune.data.tokens.turns import Spans, Turn, grouped, is_cheap, joined
from optimum_gaudi_ext.planning.messages import GaudiError

_PROBE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
_BOOKMARK = "zq7xkbookmarkkx7qz"
_AFTER_THE_END = re.compile(r"(\S|[.!?\u3002]\s+|\n)\Z")  # And not a word of the last sentence.


class ChatTokens:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        stops: Collection[int],
        is_adapter: bool,
        stats: DataStats,
    ) -> None:
        """An adapter can't add to the `stops` of its base model, so it must learn one of those."""
        self._tokenizer, self._stops, self._is_adapter = tokenizer, stops, is_adapter
        self._template, self._stats = template, stats
        self.endings: set[int] = set()  # The tokens that replies have ended with.

    def sequences(self, chat: Chat, length: int, most: int) -> Iterator[tuple[list[int], Spans]]:
        """One, unless the template writes a reply differently once the chat has gone on.

        Replies past `length` tokens are left out. As a rule, `most` characters reach that far.
        """
        given = replace(chat, messages=list(map(self._without_end_token, chat.messages)))
        chat = self._controls.as_text(given)
        if (chat.messages, chat.tools) != (given.messages, given.tools):
            self._stats.count("with a special token in a message, which stays text", chat.where)
        turns = self._turns(chat, length, most)
        groups = [[turn] for turn in turns]
        if not is_cheap(turns):
            for before, turn in itertools.pairwise(turns):
                if turn.spans[0][0] < length:
                    turn.history = self._history(chat, before, turn)
            groups = grouped(turns, length)
        if len(groups) < len(turns):
            outcome = "so long that a reply sees the ones just before it as they are learnt"
            self._stats.count(outcome, chat.where)
        yield from map(joined, groups)
        if turns[-1].last != chat.replies[-1]:  # Only so that its length can be told.
            yield list(self._reply(chat, _last_reply_within(chat, most), most).tokens), []

    def _turns(self, chat: Chat, length: int, most: int) -> list[Turn]:
        turns: list[Turn] = []
        for index in chat.replies:
            turn = self._reply(chat, index, most)
            ((start, _),) = turn.spans
            if turns and (shared := in_common(turns[-1].tokens, turn.tokens)) >= turns[-1].end:
                before = turns.pop()
                turn.first, turn.prompt = before.first, before.prompt
                *spans, (opening, _) = before.spans
                turn.spans = [*spans, (opening, min(shared, start)), *turn.spans]
            turns.append(turn)
            if start >= length:
                break
        return turns

    def _history(self, chat: Chat, before: Turn, turn: Turn) -> int:
        """How many of a turn's tokens reach to the end of the turn before. 0 if that is unclear."""
        for left_out in (before.first - chat.replies[0], 0):  # The first is quicker.
            start = before.first - left_out
            messages = chat.messages[:start] + chat.messages[before.first : turn.first + 1]
            rest = self._after(replace(chat, messages=messages), before.last - left_out)
            if rest and turn.prompt.endswith(rest):
                (tokens,) = self._controls.encode([turn.prompt[: -len(rest)]])
                return min(in_common(turn.tokens, array("i", tokens)), turn.spans[0][0])
        return 0

    def _after(self, chat: Chat, index: int) -> str:
        """What the last message's prompt has after the reply at `index`."""
        messages = [*chat.messages]
        messages[index] = _bookmarked(messages[index])
        marked = replace(chat, messages=messages)
        try:
            written = self._template.reply(marked, index)[1]
            rest = self._template.reply(marked, len(messages) - 1)[0].partition(_BOOKMARK)[2]
        except GaudiError:
            return ""
        ending, end = self._ending(messages[index], written)
        name = "" if ending is None else self._name(ending)
        tail = written[: end - len(name)].partition(_BOOKMARK)[2]
        if not rest.startswith(tail):
            return ""
        rest = rest.removeprefix(tail).replace(_BOOKMARK, "")
        return rest.removeprefix(name if rest.startswith(name) else self._earlier_ending)

    def _reply(self, chat: Chat, index: int, most: int) -> Turn:
        prompt, written = self._template.reply(chat, index)
        ending, end = self._ending(chat.messages[index], written)
        if ending is None or (self._is_adapter and ending not in self._stops):
            if ending is not None:  # A base model's frozen head may be unable to write it at all.
                end -= len(self._name(ending))
                written = written[:end]
            eos, stops = self._tokenizer.eos_token_id, self._stops
            ending = min(stops) if self._is_adapter and stops and eos not in stops else eos
            if ending is not None and not written[:end].endswith(mark := self._name(ending)):
                written = written[:end] + mark
                end = len(written)
        if ending is not None:
            self.endings.add(ending)
        texts = [prompt + part for part in (written, "", written[:end])]
        tokens, *before = self._controls.encode([text[:most] for text in texts])
        if was_cut_too_soon(tokens, len(texts[0]), most):
            tokens, *before = self._controls.encode(texts)
        # By what they share, since one token can span an edge.
        start, end = (in_common(tokens, part) for part in before)
        return Turn(array("i", tokens), [(start, len(tokens))], prompt, index, index, end)

    def _ending(self, reply: Message, written: str) -> tuple[int | None, int]:
        """The token that closes the turn, and where it ends."""
        marks = list(self._marks.finditer(written))
        if "tool_calls" in reply or not reply["content"].strip():  # These have marks inside.
            marks = [mark for mark in marks[-1:] if not written[mark.end() :].strip()]
        else:  # Without the template's marks, or the reply "end" would be found in <|im_end|>.
            own = self._marks.sub(
                lambda mark: mark[0] if mark[0] in reply["content"] else "\0" * len(mark[0]),
                written,
            )
            closing = closing_of(reply, own)
            marks = [mark for mark in marks if mark.start() >= closing]
        endings = [(self._tokenizer.convert_tokens_to_ids(mark[0]), mark.end()) for mark in marks]
        known = [ending for ending in endings if ending[0] in self._stops]
        return next(iter(known or endings), (None, len(written)))

    def _name(self, token: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(token))

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        """A template may put a token's name together from parts."""
        written = self._after_a_reply(*_PROBE)
        return ControlTokens(self._tokenizer, f"{self._tokenizer.chat_template}{written}")

    @functools.cached_property
    def _marks(self) -> re.Pattern[str]:
        """The special tokens, and any other added one that the template closes a turn with."""
        closing = self._after_a_reply().strip()
        return any_of(
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.content.strip() and (token.special or closing.startswith(token.content))
        )

    @functools.cached_property
    def _earlier_ending(self) -> str:
        """Of a reply that is not the last. gpt-oss's template has one of its own for that."""
        found = self._marks.match(self._after_a_reply(_PROBE[0]))
        return found[0] if found else ""

    def _after_a_reply(self, *messages: Message) -> str:
        with suppress(Exception):  # The template may ask for more than this chat has.
            return self._template.write([*_PROBE, *messages]).partition("Hello")[2]
        return ""

    def _without_end_token(self, message: Message) -> Message:
        """The template closes the turn itself."""
        end, content = self._tokenizer.eos_token, message["content"].rstrip()
        if message["role"] == "assistant" and end and content.endswith(end):
            text = content.removesuffix(end)
            if _AFTER_THE_END.search(text[-20:]):
                return {**message, "content": text}
        return message


def was_cut_too_soon(tokens: list[int], size: int, most: int) -> bool:
    """A text whose tokens are very long, such as runs of spaces, may fit a row after all."""
    return size > most and 16 * len(tokens) < most


def _bookmarked(reply: Message) -> Message:
    """With a word in the last thing that a template writes of it."""
    if "tool_calls" not in reply:
        return {**reply, "content": reply["content"] + _BOOKMARK}
    *calls, last = reply["tool_calls"]
    function = {**last["function"], "name": last["function"]["name"] + _BOOKMARK}
    return {**reply, "tool_calls": [*calls, {**last, "function": function}]}


def _last_reply_within(chat: Chat, most: int) -> int:
    sizes = itertools.accumulate(len(message["content"]) + 1 for message in chat.messages)
    within = bisect.bisect_left(chat.replies, bisect.bisect_left(list(sizes), most))
    return chat.replies[min(within, len(chat.replies) - 1)]
