"""Has a tokenizer's chat template write one reply, as the model would have to generate it."""

import bisect
import datetime
import functools
import importlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from optimum_gaudi_ext.finetune.data.records.kinds import Chat
from optimum_gaudi_ext.finetune.data.records.messages import REASONING, Message
from optimum_gaudi_ext.finetune.data.tokens import templates
from optimum_gaudi_ext.finetune.data.tokens.chat_check import faults_in_prompt, faults_in_reply
from optimum_gaudi_ext.planning.messages import GaudiError

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_HALF_A_TAG = re.compile(r"<[^<>\s]{0,30}\Z")
_NO_TEMPLATE = (
    "The model has no chat template, so chats are written in Alpaca's form, which is saved as its "
    "template. --chat_template chooses another."
)
_PREAMBLE = (
    "The chat template has no place for tools or reasoning, so they are written into the "
    "messages' text. The saved template does the same."
)


class ChatTemplate:
    def __init__(self, tokenizer: Any, date: datetime.date, note: Callable[[str], None]) -> None:
        """Some templates write the `date`, and a resumed run needs the same tokens."""
        self._tokenizer, self._date, self._note = tokenizer, date, note
        self.to_save: str | None = None  # If the chats needed another than the tokenizer's.

    @functools.cached_property
    def _ours(self) -> str | None:
        """For a tokenizer that has none."""
        return None if self._tokenizer.chat_template else templates.built_in("alpaca")

    def reply(self, chat: Chat, index: int) -> tuple[str, str]:
        """The prompt and the reply, in the first form that loses nothing of either."""
        *context, reply = chat.messages[: index + 1]
        failures, refusals = [], []
        write = functools.partial(self.write, variables=chat.variables)
        for template, messages in self._forms([*context, reply], chat.tools):
            try:
                prompt = write(messages[:-1], chat.tools, template, prompting=True)
                whole = write(messages, chat.tools, template)
                drops_tools = chat.tools and whole == write(messages, (), template)
            except Exception as error:  # A template is a program, and raises what it likes.
                refusals.append(f"refuses this ({error})")
                continue
            prompt, written = _split(prompt, whole, context[-1]["content"].strip())
            faults = [
                *faults_in_reply({**reply, **_calls_of(messages[-1])}, written),
                *faults_in_prompt(messages[:-1], chat.tools, prompt),
                *(["has no place for the column of tools"] if drops_tools else []),
            ]
            if not faults:
                self._adopt(template)
                return prompt, written
            failures.append(faults)
        fault = min(failures, key=len, default=refusals)[0]
        try_trl = "reasoning" in fault and not _trl()
        raise GaudiError(
            f"{chat.where}: the reply in message {index + 1} can't be learnt, since the chat "
            f"template {fault}. Change the record, or choose another --model or --chat_template."
            + " TRL has a form for training of some templates: pip install trl."
            * try_trl
        )

    def write(
        self,
        messages: list[Message],
        tools: Sequence[Any] = (),
        template: str | None = None,
        prompting: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        chosen = self._tokenizer.get_chat_template(template or self._ours, tools or None)
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=templates.on_day(self._date, chosen),
            add_generation_prompt=prompting,
            tokenize=False,
            **(variables or {}),
        )
        return text

    def _adopt(self, template: str | None) -> None:
        """Inference must write a chat as training did."""
        if template and template is self._with_preamble:
            self._note(_PREAMBLE)
            self.to_save = template
        if self._ours:
            self._note(_NO_TEMPLATE)
            self.to_save = self.to_save or self._ours

    def _forms(
        self, messages: list[Message], tools: list[Any]
    ) -> Iterator[tuple[str | None, list[Message]]]:
        """Templates differ in where they take reasoning and arguments from."""
        for template in self._templates(templates.parts_of(messages, tools)):
            has_tags = "</think>" in str(template or self._tokenizer.chat_template)
            ways = [_with_reasoning_apart, _with_reasoning_inline if has_tags else dict.copy]
            if template is self._ours and "reasoning" in self._lacking:
                del ways[0]  # Or it would drop from earlier replies what inference keeps.
            for way in ways:
                yield template, (respelt := [way(message) for message in messages])
                if any("tool_calls" in message for message in messages):
                    yield template, [_with_arguments_as_json(message) for message in respelt]

    def _templates(self, parts: set[str]) -> Iterator[str | None]:
        if parts.isdisjoint(self._lacking):  # A name that it drops may occur in the text too.
            yield self._ours  # None for the tokenizer's, which inference will use.
        if self._with_preamble:
            yield self._with_preamble
        if self._training_form:
            yield self._training_form

    @functools.cached_property
    def _lacking(self) -> list[str]:
        template = self._ours or self._tokenizer.chat_template
        return templates.lacks(template) if isinstance(template, str) else []

    @functools.cached_property
    def _with_preamble(self) -> str | None:
        template = self._ours or self._tokenizer.chat_template
        return templates.with_preamble(template, self._lacking) if self._lacking else None

    @functools.cached_property
    def _training_form(self) -> str | None:
        """Some templates, such as DeepSeek-R1's, drop even the last reply's reasoning."""
        with suppress(Exception):  # TRL tries a template that it doesn't know, which may raise.
            form: str | None = _trl().get_training_chat_template(self._tokenizer)
            return form
        return None


def in_common(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the opening that they share."""
    size = min(len(one), len(other))
    if one[:size] == other[:size]:
        return size
    return bisect.bisect_left(range(size), True, key=lambda at: one[: at + 1] != other[: at + 1])


def _trl() -> Any:
    with suppress(ImportError):
        return importlib.import_module("trl.chat_template_utils")
    return None


def _split(prompt: str, whole: str, last_words: str) -> tuple[str, str]:
    shared, ending = in_common(prompt, whole), prompt.rfind(last_words)
    # What precedes a reply may change once that is there: Mistral's drops the system message.
    if last_words and shared <= ending and (found := whole.rfind(prompt[ending:])) >= 0:
        return prompt, whole[found + len(prompt) - ending :]
    if shared < len(prompt) and (half := _HALF_A_TAG.search(prompt, max(shared - 31, 0), shared)):
        shared = half.start()  # The prompt's <think>, say, and a reply that opens with <b>.
    return whole[:shared], whole[shared:]


def _calls_of(message: Message) -> Message:
    return {key: value for key, value in message.items() if key == "tool_calls"}


def _with_reasoning_apart(message: Message) -> Message:
    thought, content = message.get(REASONING[0]), message["content"]
    if message["role"] == "assistant" and not thought and (found := _THOUGHT.match(content)):
        thought, content = found[1].strip(), found[2]
    return {**message, "content": content, **dict.fromkeys(REASONING if thought else (), thought)}


def _with_reasoning_inline(given: Message) -> Message:
    message = dict(given)
    if thought := message.pop(REASONING[0], None):
        message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
    return message


def _with_arguments_as_json(message: Message) -> Message:
    def respelt(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(respelt, calls))} if calls else message
