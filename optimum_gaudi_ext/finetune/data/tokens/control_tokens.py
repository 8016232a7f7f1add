"""Tells the control tokens that a template writes from those that a message only spells.

A spelling is replaced by a stand-in before the template sees it. To tokenise, the two change
places, and a copy of the tokenizer knows each control token by its stand-in alone. So all else is
tokenised as before, even by SentencePiece, where a text's tokens are not those of its parts.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from optimum_gaudi_ext.finetune.data.records.kinds import Chat
from optimum_gaudi_ext.finetune.data.records.messages import Message

_STAND_IN = "zq7xk{}kx7qz"  # No template's filter or tokenizer's normalizer changes these.
_ANY_STAND_IN = re.compile(_STAND_IN.format(r"\d+"))
_TAG = re.compile(r"[<\[].+[>\]]")
# Where data that is written in a model's own form means these tags as the template does.
_THOUGHT = re.compile(
    r"\A(\s*<think>)(.*?)(</think>)|\A()((?:(?!<think>).)*?)(?<![ `])(</think>\r?\n)", re.S
)
_CALL = re.compile(r"(<tool_call>)(?=\s*[{\[<]|\n|[\w.-]+\s*[\n<])(.*?)(</tool_call>|\Z)", re.S)
_RESULT = re.compile(
    r"(?:\A|(?<=</tool_response>))(\s*<tool_response>)(.*?)(</tool_response>)", re.S
)


class ControlTokens:
    """The special tokens, and the other added ones that the `template` has, such as <think>."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {t.content for t in added.values() if t.special and len(t.content.strip()) > 1}
        self._ids: dict[str, int] = {
            token.content: number
            for number, token in added.items()
            if token.content in special
            or (_TAG.fullmatch(token.content) and token.content in template)
        }
        self._swaps = {name: _STAND_IN.format(number) for name, number in self._ids.items()}
        self._swaps |= {stand_in: name for name, stand_in in self._swaps.items()}
        self._special, self._names = any_of(special), any_of(self._ids)
        self._either = any_of(self._swaps)
        # Before these, a text can be parted with no change to its tokens.
        edges = any_of(
            token.content
            for token in (added.values() if tokenizer.is_fast else ())
            if token.content in self._ids
            and not (token.lstrip or token.single_word)
            and not (token.normalized and tokenizer.backend_tokenizer.normalizer is not None)
        )
        self._edge = re.compile(f"(?={edges.pattern})")
        self._known: dict[str, list[int]] = {}

    def as_text(self, chat: Chat) -> Chat:
        messages = [
            {**self._hidden(message), "content": self._content(message)}
            for message in chat.messages
        ]
        tools, variables = self._hidden([chat.tools, chat.variables])
        return replace(chat, messages=messages, tools=tools, variables=variables)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each reply's prompt repeats the turns of the one before, which are tokenised once."""
        parted, before = [self._edge.split(text) for text in texts], self._known
        wanted = dict.fromkeys(itertools.chain(*parted))
        self._known = known = {part: before[part] for part in wanted if part in before}
        encode = self._with_copy if self._tokenizer.is_fast else self._in_parts
        new = [part for part in wanted if part not in known]
        known |= {part: list(encode(part)) for part in new if _ANY_STAND_IN.search(part)}
        if plain := [part for part in new if part not in known]:
            known |= zip(plain, self._encoded(plain), strict=True)
        return [list(itertools.chain(*map(known.__getitem__, parts))) for parts in parted]

    def _content(self, message: Message) -> str:
        text: str = message["content"]
        if not self._names.search(text):
            return text
        if message["role"] != "assistant":
            is_result = message["role"] != "system" and text.rstrip().endswith("</tool_response>")
            return self._beside(_RESULT, text) if is_result else self._hidden(text)
        thought = _THOUGHT.match(text)
        end = thought.end() if thought else 0
        return self._beside(_THOUGHT, text[:end]) + self._beside(_CALL, text[end:])

    def _beside(self, blocks: re.Pattern[str], text: str) -> str:
        """Hides all but the tags of these blocks, and those that lay out a call's arguments."""
        parts, done = [], 0
        for block in blocks.finditer(text):
            opening, inside, closing = (part for part in block.groups() if part is not None)
            if closing:
                inside = (self._special if blocks is _CALL else self._names).sub(self._swap, inside)
                parts += [self._hidden(text[done : block.start()]), opening, inside, closing]
                done = block.end()
        return "".join([*parts, self._hidden(text[done:])])

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._names.sub(self._swap, value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value

    def _swap(self, found: re.Match[str]) -> str:
        return self._swaps[found[0]]

    def _encoded(self, texts: list[str], **options: Any) -> list[list[int]]:
        options |= {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        tokens: list[list[int]] = self._tokenizer(texts, **options)["input_ids"]
        return tokens

    def _with_copy(self, text: str) -> Iterator[int]:
        copy, originals = self._copy
        text = self._either.sub(self._swap, text)
        encoding = copy.encode(text, add_special_tokens=False)
        for token, piece, span in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if piece in self._ids and piece in text[slice(*span)]:  # Unigram has it as a word too.
                yield from (part.id for letter in piece for part in copy.model.tokenize(letter))
            else:
                yield originals.get(token, token)

    @functools.cached_property
    def _copy(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """And the ids that its added tokens have in the original."""
        settings, ids = json.loads(self._tokenizer.backend_tokenizer.to_str()), {}
        for token in settings["added_tokens"]:
            token["content"] = self._swaps.get(token["content"], token["content"])
            ids[token["content"]] = token["id"]
        copy = Tokenizer.from_str(json.dumps(settings | {"truncation": None, "padding": None}))
        return copy, {copy.token_to_id(name): number for name, number in ids.items()}

    def _in_parts(self, text: str) -> Iterator[int]:
        """A tokenizer in Python takes the parts between added tokens one by one, too."""
        for part in re.split(f"({self._names.pattern})", text):
            if _ANY_STAND_IN.search(part):
                spelt = self._either.sub(self._swap, part)
                yield from self._encoded([spelt], split_special_tokens=True)[0]
            elif part:
                yield from self._encoded([part])[0]


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """The longest that fits, as a tokenizer chooses."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
