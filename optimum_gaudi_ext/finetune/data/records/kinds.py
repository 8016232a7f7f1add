"""The three kinds of record, made from the rows of any format."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_gaudi_ext.finetune.data.columns import Layout, of_instruction
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.finetune.data.records import weights
from optimum_gaudi_ext.finetune.data.records.cells import as_text, parsed
from optimum_gaudi_ext.finetune.data.records.messages import (
    Message,
    is_learnt,
    read_messages,
    read_tools,
)
from optimum_gaudi_ext.planning.messages import GaudiError

_MAX_DEPTH = 200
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
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.


Record = Text | Pair | Chat


def make_record(
    where: str, row: Mapping[str, Any], layout: Layout, of_chat: Layout, other_tasks: Layout
) -> Record | None:
    """None if there is nothing to learn from it. `of_chat` has a chat's further columns."""
    if _is_switched_off(where, row, other_tasks):
        return None
    if "text" in layout:
        text = as_text(where, layout["text"], row[layout["text"]])
        return Text(where, [text]) if text.strip() else None
    names = list(layout.values())
    if "prompt" in layout and not _hold_messages([row[name] for name in names]):
        prompt, completion = (as_text(where, name, row[name]) for name in names)
        _refuse_half_a_prompt(where, row, names, prompt)
        _refuse_other_tasks(where, row, other_tasks, layout, True)
        return Pair(where, prompt, completion) if prompt.strip() and completion.strip() else None

    if "instruction" in layout:
        messages = learnt = _turns_of_instruction(where, row, layout | of_chat)
    else:
        *prompts, learnt = (read_messages(where, name, row[name]) for name in names)
        messages = [*prompts[0], *learnt] if prompts else learnt
    has_reply = bool(messages) and messages[-1]["role"] == "assistant"
    _refuse_other_tasks(where, row, other_tasks, layout, has_reply)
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
    variables = _variables(where, name, row[name]) if (name := of_chat.get("variables")) else {}
    _refuse_deep_nesting(where, [*messages, *tools, variables])
    return Chat(where, messages, replies, tools, variables) if replies else None


def _turns_of_instruction(where: str, row: Mapping[str, Any], layout: Layout) -> list[Message]:
    """Alpaca's record, joined as LLaMA-Factory joins it."""
    parts = (layout.get(role) for role in ("instruction", "input", "context"))
    texts = [as_text(where, name, row[name]) for name in parts if name]
    prompt = "\n".join(text for text in texts if text.strip())
    name = layout.get("history", "")
    history = (name and parsed(where, name, row[name])) or []
    if not (isinstance(history, list) and all(_is_a_pair(turn) for turn in history)):
        raise GaudiError(
            f'{where}: {name!r} must hold pairs, as in [["question", "answer"]], not '
            f"{history!r:.60}."
        )
    texts = [as_text(where, name, text) for turn in history for text in turn]
    texts += [prompt, as_text(where, layout["output"], row[layout["output"]])]
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": next(roles), "content": text} for text in texts] if prompt else []


def _is_a_pair(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2


def _refuse_deep_nesting(where: str, level: list[Any]) -> None:
    """Templates and all else that walks through a chat do so by recursion."""
    for _ in range(_MAX_DEPTH):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [one for items in inner for one in items if isinstance(one, dict | list)]):
            return
    raise GaudiError(f"{where}: a tool or a call is nested more than {_MAX_DEPTH} levels deep.")


def _variables(where: str, column: str, value: Any) -> dict[str, Any]:
    variables = parsed(where, column, value) or {}
    if not isinstance(variables, dict):
        raise GaudiError(f"{where}: {column!r} must hold an object, not {variables!r:.60}.")
    return {name: value for name, value in variables.items() if value is not None}


def _is_switched_off(where: str, row: Mapping[str, Any], columns: Layout) -> bool:
    """A message's marks, on a whole record. Most of those names may be any other column too."""
    marks = {role: row[name] for role, name in columns.items() if role in weights.NAMES}
    meant = {role: value for role, value in marks.items() if _is_a_mark(role, value)}
    return bool(meant) and weights.weight_of(where, meant, "the record's") == 0


def _is_a_mark(name: str, value: Any) -> bool:
    if name == "loss":  # As a number, it is one that was measured.
        return str(value).strip().lower() == "false"
    return name.startswith("loss_") or weights.as_weight(value) == 0


def _refuse_other_tasks(
    where: str, row: Mapping[str, Any], columns: Layout, layout: Layout, has_reply: bool
) -> None:
    """Without such a column, the model would learn something else than the record says."""
    for role, name in columns.items():
        value = str(row[name])[:20].strip().lower()
        if role == "label":
            is_bad = value == "false" or ("kto" in name.lower() and weights.as_weight(value) == 0)
            fault = is_bad and "marks the reply as a bad one. Delete such records"
        elif value in ("", "none", "nan", "[]") or role in weights.NAMES:
            continue
        elif role == "history":
            is_read = "instruction" in layout
            fault = not is_read and "holds earlier turns. Write them all as a list of messages"
        elif role == "chosen":
            fault = not has_reply and "holds the last reply, as for DPO. Append it to the messages"
        else:
            fault = f"holds {role}, and this command learns text alone. Delete such records"
        if fault:
            raise GaudiError(f"{where}: {name!r} {fault}, or delete that column.")


def _hold_messages(values: list[Any]) -> bool:
    in_cells = all(isinstance(value, str) and _OPENS_LIKE_CHAT.match(value) for value in values)
    return in_cells or any(isinstance(value, list) for value in values)


def _refuse_half_a_prompt(where: str, row: Mapping[str, Any], used: list[str], prompt: str) -> None:
    """The answer to "Translate this" would be learnt with nothing to translate."""
    if used[0].strip().lower() != "instruction":
        return
    for name in of_instruction(list(row)):
        text = as_text(where, name, str(row[name] or "")).strip()
        if name not in used and text not in ("[]", "nan") and text not in prompt:
            raise GaudiError(
                f"{where}: the completion would be learnt without the text in {name!r}, which "
                f"belongs to {used[0]!r}. Drop the column flags, or delete {name!r}."
            )
