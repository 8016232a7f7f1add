"""From a record's columns to what is learnt of it: all that is the same for every layout."""

from collections.abc import Mapping
from typing import Any

from optimum_gaudi_ext.finetune.data.columns import Choice
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.finetune.data.records import weights
from optimum_gaudi_ext.finetune.data.records.cells import parsed
from optimum_gaudi_ext.finetune.data.records.kinds import Chat, Pair, Record, Text
from optimum_gaudi_ext.finetune.data.records.layout import Cells, Conversation
from optimum_gaudi_ext.finetune.data.records.messages import is_learnt, read_tools
from optimum_gaudi_ext.finetune.data.records.names import Roles
from optimum_gaudi_ext.planning.messages import GaudiError

_MAX_DEPTH = 200


def make_record(where: str, values: Mapping[str, Any], choice: Choice) -> Record | None:
    """None if there is nothing to learn from it."""
    if _is_switched_off(where, values, choice.of_other_tasks):
        return None
    made = choice.layout.read(Cells(where, values, choice.needed | choice.optional))
    if isinstance(made, Text):
        return made if any(map(str.strip, made.parts)) else None
    if isinstance(made, Pair):
        _refuse_other_tasks(where, values, choice.of_other_tasks, has_reply=True)
        return made if made.prompt.strip() and made.completion.strip() else None
    has_reply = bool(made.messages) and made.messages[-1]["role"] == "assistant"
    _refuse_other_tasks(where, values, choice.of_other_tasks, has_reply)
    return _chat(made, Cells(where, values, choice.of_chat))


def _chat(conversation: Conversation, cells: Cells) -> Chat | None:
    """With the columns that any chat may have."""
    where, messages, first_learnt = cells.where, conversation.messages, conversation.first_learnt
    opening = {"role": "system", "content": cells.text("system")}
    if opening["content"].strip() and opening not in messages[:1]:
        messages, first_learnt = [opening, *messages], first_learnt + 1
    tools = read_tools(where, cells.names.get("tools", ""), cells.value("tools"))
    if sum(len(message["content"]) for message in messages) > MAX_RECORD:
        raise too_large(where)
    replies = [at for at in range(max(first_learnt, 1), len(messages)) if is_learnt(messages[at])]
    variables = _variables(where, cells.names.get("variables", ""), cells.value("variables"))
    _refuse_deep_nesting(where, [*messages, *tools, variables])
    return Chat(where, messages, replies, tools, variables) if replies else None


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


def _is_switched_off(where: str, values: Mapping[str, Any], columns: Roles) -> bool:
    """A message's marks, on a whole record. Most of those names may be any other column too."""
    marks = {role: values[name] for role, name in columns.items() if role in weights.NAMES}
    meant = {role: value for role, value in marks.items() if _is_a_mark(role, value)}
    return bool(meant) and weights.weight_of(where, meant, "the record's") == 0


def _is_a_mark(name: str, value: Any) -> bool:
    if name == "loss":  # As a number, it is one that was measured.
        return str(value).strip().lower() == "false"
    return name.startswith("loss_") or weights.as_weight(value) == 0


def _refuse_other_tasks(
    where: str, values: Mapping[str, Any], columns: Roles, has_reply: bool
) -> None:
    """Without such a column, the model would learn something else than the record says."""
    for role, name in columns.items():
        value = str(values[name])[:20].strip().lower()
        if role == "label":
            is_bad = value == "false" or ("kto" in name.lower() and weights.as_weight(value) == 0)
            fault = is_bad and "marks the reply as a bad one. Delete such records"
        elif value in ("", "none", "nan", "[]") or role in weights.NAMES:
            continue
        elif role == "history":
            fault = "holds earlier turns. Write them all as a list of messages"
        elif role == "chosen":
            fault = not has_reply and "holds the last reply, as for DPO. Append it to the messages"
        else:
            fault = f"holds {role}, and this command learns text alone. Delete such records"
        if fault:
            raise GaudiError(f"{where}: {name!r} {fault}, or delete that column.")
