"""The three kinds of record, made from the rows of any format."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from optimum_gaudi_ext.cli.data.cells import as_text
from optimum_gaudi_ext.cli.data.columns import Layout, of_instruction
from optimum_gaudi_ext.cli.data.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.cli.data.messages import Message, is_learnt, read_messages, read_tools
from optimum_gaudi_ext.planning.messages import GaudiError

_OPENS_LIKE_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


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
    messages: list[Message]
    replies: list[int]  # Which of the messages are learnt.
    tools: list[Any]


Record = Text | Pair | Chat


def make_record(
    where: str, row: Mapping[str, Any], layout: Layout, of_chat: Layout
) -> Record | None:
    """None if there is nothing to learn from it. `of_chat` has a chat's further columns."""
    if "text" in layout:
        text = as_text(where, layout["text"], row[layout["text"]])
        return Text(where, [text]) if text.strip() else None
    names = list(layout.values())
    if "prompt" in layout and not _hold_messages([row[name] for name in names]):
        prompt, completion = (as_text(where, name, row[name]) for name in names)
        _refuse_half_a_prompt(where, row, names, prompt)
        return Pair(where, prompt, completion) if prompt.strip() and completion.strip() else None

    *prompts, learnt = (read_messages(where, name, row[name]) for name in names)
    messages = [*prompts[0], *learnt] if prompts else learnt
    first_learnt, tools = len(messages) - len(learnt), []
    if (name := of_chat.get("system")) and (system := as_text(where, name, row[name])).strip():
        opening = {"role": "system", "content": system}
        if opening not in messages[:1]:
            messages, first_learnt = [opening, *messages], first_learnt + 1
    if name := of_chat.get("tools"):
        tools = read_tools(where, name, row[name])
    if sum(len(message["content"]) for message in messages) > MAX_RECORD:
        raise too_large(where)
    replies = [at for at in range(max(first_learnt, 1), len(messages)) if is_learnt(messages[at])]
    return Chat(where, messages, replies, tools) if replies else None


def _hold_messages(values: list[Any]) -> bool:
    in_cells = all(isinstance(value, str) and _OPENS_LIKE_CHAT.match(value) for value in values)
    return in_cells or any(isinstance(value, list) for value in values)


def _refuse_half_a_prompt(where: str, row: Mapping[str, Any], used: list[str], prompt: str) -> None:
    """The answer to "Translate this" would be learnt with nothing to translate."""
    if used[0].strip().lower() != "instruction":
        return
    for name in of_instruction(list(row)):
        if name not in used and as_text(where, name, row[name]).strip() not in prompt:
            raise GaudiError(
                f"{where}: the completion would be learnt without the text in {name!r}, which "
                f"belongs to {used[0]!r}. Join the two into one column, or delete {name!r}."
            )
