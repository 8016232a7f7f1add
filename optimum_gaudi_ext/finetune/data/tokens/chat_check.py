"""Finds what a chat template has dropped or mangled. Templates do both without a word."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from optimum_gaudi_ext.finetune.data.records.messages import REASONING, Message

_THINK = re.compile("</?think>")  # Templates write their own tags, and the space around them.
# Any other mention of a tag is text. Some models leave the opening tag to the prompt.
_HAS_THOUGHT = re.compile(r"\A\s*<think>|</think>\r?\n")
_WORD = re.compile(r"[^\W_]+")


def faults_in_reply(reply: Message, written: str) -> Iterator[str]:
    """Each is what the template does, such as "leaves out the reply's text"."""
    yield from _faults_in_calls(reply, written)
    *thoughts, answer = _parts(reply)
    if any(part.strip() not in written for part in (*thoughts, reply.get(REASONING[0], ""))):
        yield "has no place for the reply's reasoning"
    if answer.strip() not in written:
        beside = " beside its tool call" * ("tool_calls" in reply)
        yield f"leaves out or changes the reply's text{beside}"


def faults_in_prompt(messages: list[Message], tools: list[Any], written: str) -> Iterator[str]:
    """Of the earlier replies, only the calls are asked for: to drop their reasoning is usual."""
    for tool in tools:
        name = tool["function"].get("name") if isinstance(tool.get("function"), dict) else None
        if name and str(name) not in written:
            yield f"has no place for the tool {name!r} of the column of tools"
    turn = 0  # Where the last user's message is. A short text may well occur before that too.
    for number, message in enumerate(messages, start=1):
        role, content = message["role"], message["content"].strip()
        if role == "assistant":
            yield from _faults_in_calls(message, written[turn:])
        elif (found := written.find(content, 0 if role == "system" else turn)) >= 0:
            turn = found + len(content) if role == "user" else turn
        elif role != "tool" or not _holds_words(written[turn:], content):
            yield f"leaves out or changes message {number}, whose role is {role!r}"


def closing_of(reply: Message, written: str) -> int:
    """Where the reply's own text ends, and what the template adds begins."""
    answer = _parts(reply)[-1].strip()
    return written.rfind(answer) + len(answer) if answer else len(written)


def _parts(reply: Message) -> list[str]:
    """The reasoning that its text has, and then the answer."""
    text = reply["content"]
    return _THINK.split(text) if _HAS_THOUGHT.search(text) else [text]


def _faults_in_calls(message: Message, written: str) -> Iterator[str]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    for name, count in Counter(call["name"] for call in calls).items():
        if written.count(name) < count:
            which = "more than one tool call in a reply" if calls[0]["name"] in written else None
            yield f"has no place for {which or f'the tool call {name!r}'}"
    for call in calls:
        arguments = call["arguments"]
        if isinstance(arguments, str):
            is_right = arguments in written and _as_json(arguments) not in written
        else:
            in_python = _as_json(arguments) not in written and repr(arguments) in written
            is_right = not in_python and all(_holds_words(written, s) for s in _strings(arguments))
        if not is_right:
            yield f"leaves out or changes the arguments of the tool call {call['name']!r}"


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _holds_words(written: str, text: str) -> bool:
    """Each template escapes a tool's arguments and results in its own way."""
    if text in written or json.dumps(text)[1:-1] in written:
        return True
    place = 0
    return all((place := written.find(word, place)) >= 0 for word in _WORD.findall(text))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _strings(item)
