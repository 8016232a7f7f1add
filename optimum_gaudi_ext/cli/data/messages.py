"""A chat's messages, as people spell them, in the one form that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from optimum_gaudi_ext.cli.data.cells import as_text, parsed
from optimum_gaudi_ext.planning.messages import GaudiError

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # Each template reads one of these.
_ROLES = {  # ShareGPT's, Gemini's, and OpenAI's newer and older ones.
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant"),
    "function_call": "assistant",
    "observation": "tool",
    "model": "assistant",
    "developer": "system",
    **dict.fromkeys(("function", "function_response", "function-response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_BODIES = {"content", "value", "tool_calls", "function_call", *REASONING}
_WEIGHTS = {
    **dict.fromkeys(("0", "0.0", "false"), 0),
    **dict.fromkeys(("1", "1.0", "true", ""), 1),
}
_CHAT_FORM = 'a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}]'


def read_messages(where: str, column: str, value: Any) -> list[Message]:
    value = parsed(where, column, value)
    if value is not None and not isinstance(value, list):
        raise GaudiError(f"{where}: {column!r} must hold {_CHAT_FORM}, not {repr(value)[:60]}.")
    return [_message(where, column, message) for message in value or ()]


def read_tools(where: str, column: str, value: Any) -> list[Any]:
    tools = parsed(where, column, value) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise GaudiError(f"{where}: {column!r} must hold a list of objects, not {tools!r:.60}.")
    return [{"type": "function", "function": t} if _is_bare(t) else t for t in tools]


def is_learnt(message: Message) -> bool:
    holds = message["content"].strip() or message.keys() & {"tool_calls", REASONING[0]}
    # A weight of 0 is OpenAI's mark for a reply that is only context.
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(holds)


def _is_bare(tool: dict[str, Any]) -> bool:
    return "name" in tool and "function" not in tool and tool.get("type", "function") == "function"


def _message(where: str, column: str, given: Any) -> Message:
    items = given.items() if isinstance(given, dict) else ()
    fields = {str(key).strip().lower(): value for key, value in items}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or fields.keys().isdisjoint(_BODIES):
        raise GaudiError(
            f"{where}: {column!r} must hold {_CHAT_FORM}, but one message is {repr(given)[:60]}."
        )
    content = fields.pop("content", None)
    content = fields.pop("value", None) if content is None else content
    role = role.strip().lower()
    if "loss_weight" in fields:  # LLaMA-Factory's name.
        fields.setdefault("weight", fields.pop("loss_weight"))
    if role == "function_call" and content:
        fields["tool_calls"], content = content, None
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content, thought, calls = _joined_parts(where, column, content)
        if calls:
            fields["tool_calls"] = [*(fields.get("tool_calls") or ()), *calls]
        if thought:
            fields[REASONING[0]] = as_text(where, column, fields.get(REASONING[0])) + thought
    others = _other_fields(where, fields) if fields else {}
    return {**others, "role": _ROLES.get(role, role), "content": as_text(where, column, content)}


def _joined_parts(
    where: str, column: str, parts: list[dict[str, Any]]
) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the tool calls."""
    text, thought, calls = "", "", []
    for part in parts:
        kind = str(part.get("type") or "text").lower()
        body = next(
            (part[key] for key in (kind, "text", "value") if part.get(key) is not None), None
        )
        if body is None or kind not in (*_TEXT_PARTS, *REASONING, "tool_call"):
            raise GaudiError(f"{where}: {column!r} must hold text, not {part!r:.60}.")
        if kind == "tool_call":
            calls.append(parsed(where, kind, body))
        elif kind in REASONING or part.get("thought"):
            thought += as_text(where, column, body)
        else:
            text += as_text(where, column, body)
    return text, thought, calls


def _other_fields(where: str, given: dict[str, Any]) -> dict[str, Any]:
    """None is empty: Parquet gives each message every key, which templates take for a value."""
    fields = {key: value for key, value in given.items() if value is not None}
    if "weight" in fields:
        if (weight := _WEIGHTS.get(str(fields["weight"]).strip().lower())) is None:
            raise GaudiError(
                f"{where}: a message's weight must be 1, or 0 for a reply that is only context, "
                f"not {fields['weight']!r:.60}."
            )
        fields["weight"] = weight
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
