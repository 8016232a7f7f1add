"""Turns a chat into tokens, with each reply after the very prompt that inference would give it."""

import bisect
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from optimum_gaudi_ext.cli.data.chat_check import closing_of
from optimum_gaudi_ext.cli.data.chat_template import ChatTemplate, in_common
from optimum_gaudi_ext.cli.data.messages import Message
from optimum_gaudi_ext.cli.data.records import Chat

Spans = list[tuple[int, int]]  # Where each run of learnt tokens starts and ends.

_PROBE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


class ChatTokens:
    def __init__(
        self, tokenizer: Any, template: ChatTemplate, stops: Collection[int], is_adapter: bool
    ) -> None:
        """An adapter can't add to the `stops` of its base model, so it must learn one of those."""
        self._tokenizer, self._stops, self._is_adapter = tokenizer, stops, is_adapter
        self._template = template
        self.endings: set[int] = set()  # The tokens that replies have ended with.

    def sequences(self, chat: Chat, length: int, most: int) -> Iterator[tuple[list[int], Spans]]:
        """One, unless the template writes a reply differently once the chat has gone on.

        Replies past `length` tokens are left out, and no text past `most` characters is read.
        """
        chat = replace(chat, messages=list(map(self._without_end_token, chat.messages)))
        tokens: list[int] = []
        spans: Spans = []
        needed = 0
        for index in chat.replies:
            later, start, end = self._reply(chat, index, most)
            if spans and (shared := in_common(tokens, later)) >= needed:
                spans[-1] = (spans[-1][0], min(shared, start))
            elif spans:
                yield tokens, spans
                spans = []
            tokens, needed = later, end
            spans.append((start, len(tokens)))
            if start >= length:
                break
        yield tokens, spans
        if index != chat.replies[-1]:  # Only so that its length can be told.
            yield self._reply(chat, _last_reply_within(chat, most), most)[0], []

    def _reply(self, chat: Chat, index: int, most: int) -> tuple[list[int], int, int]:
        """The tokens up to a reply, where it starts, and where the token that ends it does."""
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
        texts = [(prompt + part)[:most] for part in (written, "", written[:end])]
        tokens, *before = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        # By what they share, since one token can span an edge.
        return tokens, in_common(tokens, before[0]), in_common(tokens, before[1])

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
    def _marks(self) -> re.Pattern[str]:
        """The special tokens, and any other added one that the template closes a turn with."""
        closing = ""
        with suppress(Exception):  # The template may ask for more than this chat has.
            closing = self._template.write(_PROBE).rpartition("Hello")[2].strip()
        marks = [
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.content.strip() and (token.special or closing.startswith(token.content))
        ]
        return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")

    def _without_end_token(self, message: Message) -> Message:
        """The template closes the turn itself."""
        end, content = self._tokenizer.eos_token, message["content"].rstrip()
        if message["role"] == "assistant" and end and content.endswith(end):
            return {**message, "content": content.removesuffix(end)}
        return message


def _last_reply_within(chat: Chat, most: int) -> int:
    sizes = itertools.accumulate(len(message["content"]) + 1 for message in chat.messages)
    within = bisect.bisect_left(chat.replies, bisect.bisect_left(list(sizes), most))
    return chat.replies[min(within, len(chat.replies) - 1)]
