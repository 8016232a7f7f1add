"""A chat's messages, as people spell them, in the one form that chat templates take."""

import json
from contextlib import suppress
from typing import Any, TypeGuard

from optimum_gaudi_ext.finetune.data.records import weights
from optimum_gaudi_ext.finetune.data.records.cells import as_text, parsed
from optimum_gaudi_ext.planning.messages import GaudiError

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # Each template reads one of these.
_CALLS = ("function_call", "tool_call")  # Roles.
_ROLES = {  # ShareGPT's, ms-swift's, Gemini's, and OpenAI's newer and older ones.
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(_CALLS, "assistant"),
    **dict.fromkeys(("observation", "tool_response"), "tool"),
    "model": "assistant",
    "developer": "system",
    **dict.fromkeys(("function", "function_response", "function-response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_BODIES = {"content", "value", "tool_calls", "function_call", "refusal", *REASONING}
# Ollama's images, OpenAI's audio, and what the exports of chat programs call the others.
_ATTACHMENTS = {
    *("images", "image", "image_url", "videos", "video", "video_url"),
    *("audios", "audio", "audio_url", "files", "file", "attachments"),
}
_CHAT_FORM = 'a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}]'


def read_messages(where: str, column: str, value: Any) -> list[Message]:
    value = parsed(where, column, value)
    if value is not None and not isinstance(value, list):
        raise GaudiError(f"{where}: {column!r} must hold {_CHAT_FORM}, not {repr(value)[:60]}.")
    messages: list[Message] = []
    before: Message = {}
    for given in value or ():
        fields = _fields(where, column, given)
        message = _message(where, column, fields)
        if _goes_on(before, fields):
            both_call = before["role"] == fields["role"] == "tool_call"
            message = _as_one(where, messages.pop(), message, both_call)
        messages.append(message)
        before = fields
    return messages


def read_tools(where: str, column: str, value: Any) -> list[Any]:
    tools = parsed(where, column, value) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise GaudiError(f"{where}: {column!r} must hold a list of objects, not {tools!r:.60}.")
    return [{"type": "function", "function": t} if _is_bare(t) else t for t in tools]


def is_learnt(message: Message) -> bool:
    holds = message["content"].strip() or message.keys() & {"tool_calls", REASONING[0]}
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(holds)


def _is_bare(tool: dict[str, Any]) -> bool:
    return "name" in tool and "function" not in tool and tool.get("type", "function") == "function"


def _fields(where: str, column: str, given: Any) -> dict[str, Any]:
    """None is empty: Parquet gives each message every key, which templates take for a value."""
    items = given.items() if isinstance(given, dict) else ()
    fields = {str(key).strip().lower(): value for key, value in items}
    role = fields.pop("role", None) or fields.pop("from", None)
    for name in sorted(_ATTACHMENTS & fields.keys()):
        if fields.pop(name):
            raise GaudiError(
                f"{where}: a message has {name!r}, and this command learns text alone. Delete "
                "such records, or delete that field."
            )
    if not isinstance(role, str) or fields.keys().isdisjoint(_BODIES):
        raise GaudiError(
            f"{where}: {column!r} must hold {_CHAT_FORM}, but one message is {repr(given)[:60]}."
        )
    fields["role"] = role.strip().lower()
    return {key: value for key, value in fields.items() if value is not None}


def _message(where: str, column: str, given: dict[str, Any]) -> Message:
    fields = {key: given[key] for key in given if key not in weights.MARKS}
    role, content = fields.pop("role"), fields.pop("content", None)
    content = fields.pop("value", None) if content is None else content
    if role in _CALLS and content:
        fields["tool_calls"], content = content, None
    if "tool_name" in fields:  # Ollama's.
        fields.setdefault("name", fields.pop("tool_name"))
    marked: list[dict[str, Any]] = []  # The parts, and whatever else may be learnt or not.
    for name in (*REASONING, "refusal", "tool_calls", "function_call"):
        if name in REASONING and _are_parts(parts := fields.get(name)):
            fields[name] = "".join(_joined_parts(where, name, parts)[:2])
            marked += parts
        elif fields.get(name):
            marked.append({})
    if _are_parts(content):
        marked += content
        content, thought, calls = _joined_parts(where, column, content)
        if calls:
            fields["tool_calls"] = [*(fields.get("tool_calls") or ()), *calls]
        if thought:
            fields[REASONING[0]] = as_text(where, column, fields.get(REASONING[0])) + thought
    elif content:
        marked.append({})
    text = as_text(where, column, content)
    if (refusal := as_text(where, "refusal", fields.pop("refusal", None) or None)) not in text:
        text = "\n\n".join(filter(None, (text, refusal)))
    role = _ROLES.get(role, role)
    weight = _weight(where, role, given, marked, len(text))
    return {
        **(_other_fields(where, fields) if fields else {}),
        **weight,
        "role": role,
        "content": text,
    }


def _weight(
    where: str, role: str, given: dict[str, Any], parts: list[dict[str, Any]], size: int
) -> dict[str, int]:
    """A part with no mark of its own has its message's."""
    ranges = weights.weights_of_ranges(where, given, size)
    if role != "assistant":  # Only Axolotl's marks have a meaning here.
        marks = ({key: one.get(key) for key in ("train", "training")} for one in (given, *parts))
        if 1 in ranges or any(weights.weight_of(where, one) for one in marks):
            raise GaudiError(
                f"{where}: a message whose role is {role!r} is marked to be learnt, and this "
                "command learns only the assistant's. Delete that mark."
            )
        return {}
    whole = weights.weight_of(where, given)
    of_parts = [weights.weight_of(where, part) for part in parts] or [None]
    found = {whole if weight is None else weight for weight in of_parts}
    weight = weights.one_weight(where, ranges if ranges and whole != 0 else found)
    return {} if weight is None else {"weight": weight}


def _goes_on(before: dict[str, Any], fields: dict[str, Any]) -> bool:
    """ms-swift writes each call of a reply, and each part with a mark, as a message."""
    roles = {before.get("role"), fields["role"]}
    is_marked = not {"loss", "loss_scale"}.isdisjoint({*before, *fields})
    return roles <= {"assistant", "tool_call"} and ("tool_call" in roles or is_marked)


def _as_one(where: str, first: Message, second: Message, both_call: bool) -> Message:
    message = {**second, **first}
    for key in ("content", "tool_calls", REASONING[0]):
        if key in first and key in second:
            message[key] = first[key] + second[key]
    if not both_call or second.get("weight") == 0:  # Otherwise the first call's mark is for all.
        weights.one_weight(where, (first.get("weight"), second.get("weight")))
    return message


def _are_parts(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and all(isinstance(part, dict) for part in value)


def _joined_parts(
    where: str, column: str, parts: list[dict[str, Any]]
) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the tool calls."""
    text, thought, calls = "", "", []
    for part in parts:
        kind = str(part.get("type") or "text").lower()
        keys = (kind, "text", "value", "content")
        body = next((part[key] for key in keys if part.get(key) is not None), None)
        is_known = kind in (*_TEXT_PARTS, *REASONING, "tool_call")
        if body is None or not is_known or any(map(part.get, _ATTACHMENTS)):
            raise GaudiError(f"{where}: {column!r} must hold text, not {part!r:.60}.")
        if kind == "tool_call":
            calls.append(parsed(where, kind, body))
        elif kind in REASONING or part.get("thought"):
            thought += as_text(where, column, body)
        else:
            text += as_text(where, column, body)
    return text, thought, calls


def _other_fields(where: str, fields: dict[str, Any]) -> dict[str, Any]:
    thoughts = {as_text(where, key, fields.pop(key, None)).strip() for key in REASONING} - {""}
    if len(thoughts) > 1:
        raise GaudiError(f"{where}: a message has different texts in {REASONING}. Keep one.")
    if thoughts:
        fields[REASONING[0]] = thoughts.pop()
    calls = parsed(where, "tool_calls", fields.pop("tool_calls", None))
    if calls := calls or parsed(where, "function_call", fields.pop("function_call", None)):
        listed = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [_call(where, call) for call in listed]
    return fields


def _call(where: str, given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise GaudiError(
            f'{where}: a tool call is an object such as {{"function": {{"name": "...", '
            f'"arguments": {{...}}}}}}, not {given!r:.60}.'
        )
    arguments = function.get("arguments", function.get("parameters", function.get("args")))
    with suppress(ValueError, RecursionError):  # OpenAI keeps them as JSON in a string.
        while isinstance(arguments, str) and arguments:
            arguments = json.loads(arguments)
    call = {"name": function["name"], "arguments": {} if arguments in (None, "") else arguments}
    identity = {"id": given["id"]} if given.get("id") else {}
    return {**identity, "type": "function", "function": call}
