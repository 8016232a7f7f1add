"""The three kinds of record, made from the rows of any format."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from optimum_gaudi_ext.cli.data.columns import TOOLS, Layout
from optimum_gaudi_ext.cli.data.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.planning.messages import GaudiError

_SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's, under "from" and "value".
_OPENS_LIKE_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_CHAT_FORM = 'a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}]'


@dataclass(frozen=True, eq=False)
class Text:
    where: str
    parts: Iterable[str]  # A file's are read as they are used, once.


@dataclass(frozen=True, eq=False)
class Pair:
    where: str
    prompt: str
    completion: str


@dataclass(frozen=True, eq=False)
class Chat:
    where: str
    messages: list[dict[str, Any]]
    replies: list[int]  # Which of the messages are learnt.
    tools: Any = None


Record = Text | Pair | Chat


def make_record(where: str, row: Mapping[str, Any], layout: Layout) -> Record | None:
    """None if there is nothing to learn from it."""
    if "text" in layout:
        text = _text(where, layout["text"], row[layout["text"]])
        return Text(where, [text]) if text.strip() else None
    names = list(layout.values())
    if "prompt" in layout and not _hold_messages([row[name] for name in names]):
        prompt, completion = (_text(where, name, row[name]) for name in names)
        return Pair(where, prompt, completion) if prompt.strip() and completion.strip() else None

    *context, learnt = (_messages(where, name, row[name]) for name in names)
    messages = [*context[0], *learnt] if context else learnt
    replies = [
        index
        for index in range(max(len(messages) - len(learnt), 1), len(messages))
        if messages[index]["role"] == "assistant"
        and messages[index].get("weight") != 0  # OpenAI's mark for a reply that is only context.
        and (messages[index]["content"].strip() or messages[index].get("tool_calls"))
    ]
    if sum(len(message["content"]) for message in messages) > MAX_RECORD:
        raise too_large(where)
    tools = _parsed(where, TOOLS, row.get(TOOLS)) or None
    return Chat(where, messages, replies, tools) if replies else None


def _hold_messages(values: list[Any]) -> bool:
    in_cells = all(isinstance(value, str) and _OPENS_LIKE_CHAT.match(value) for value in values)
    return in_cells or any(isinstance(value, list) for value in values)


def _text(where: str, column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if not isinstance(value, str):
        hint = " From pandas, save with orient='records'." * isinstance(value, dict)
        raise GaudiError(f"{where}: {column!r} must hold text, not {repr(value)[:60]}.{hint}")
    if len(value) > MAX_RECORD:
        raise too_large(where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise GaudiError(f"{where}: {column!r} holds half of a surrogate pair.") from error
    return value


def _parsed(where: str, column: str, value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it if pandas wrote the file."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value) if value.strip() else None
    raise GaudiError(
        f"{where}: {column!r} must hold a list, or one written as JSON, not {value[:60]!r}."
    )


def _messages(where: str, column: str, value: Any) -> list[dict[str, Any]]:
    value = _parsed(where, column, value)
    if value is not None and not isinstance(value, list):
        raise GaudiError(f"{where}: {column!r} must hold {_CHAT_FORM}, not {repr(value)[:60]}.")
    return [_message(where, column, message) for message in value or ()]


def _message(where: str, column: str, given: Any) -> dict[str, Any]:
    items = given.items() if isinstance(given, dict) else ()
    fields = {str(key).strip().lower(): value for key, value in items}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
        raise GaudiError(
            f"{where}: {column!r} must hold {_CHAT_FORM}, but one message is {repr(given)[:60]}."
        )
    content = fields.pop("content", None)
    content = fields.pop("value", None) if content is None else content
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(_text(where, column, part["text"]) for part in content)
    role = role.strip().lower()
    # Parquet gives each message the keys of all, and a template takes a key for a value.
    others = {key: value for key, value in fields.items() if value is not None}
    return {**others, "role": _SPEAKERS.get(role, role), "content": _text(where, column, content)}
