"""`--preview`: the data as training would read it."""

import json

from optimum_gaudi_ext.cli.data.messages import REASONING, Message
from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.data.records import Chat, Pair, Record, Text

_RECORDS, _MESSAGES, _CHARACTERS = 3, 8, 300


def preview(title: str, data: Data) -> str:
    """Reads to the end, so that it finds any broken line."""
    lines = []
    for number, record in enumerate(data, start=1):
        fields = _fields(record) if number <= _RECORDS or isinstance(record, Text) else []
        if number <= _RECORDS:
            lines.append(f"\nRecord {number} ({record.where})")
            lines += [f"  {label}: {_shortened(text)}" for label, text in fields[:_MESSAGES]]
            lines += [f"  and {len(fields) - _MESSAGES} more"] * (len(fields) > _MESSAGES)
    return "\n".join([data.summary(title), *lines])


def _fields(record: Record) -> list[tuple[str, str]]:
    if isinstance(record, Pair):
        return [("prompt", record.prompt), ("completion (learnt)", record.completion)]
    if isinstance(record, Chat):
        replies = set(record.replies)
        return [
            (message["role"] + " (learnt)" * (index in replies), _said(message))
            for index, message in enumerate(record.messages)
        ]
    opening = ""
    for part in record.parts:
        opening += part[: _CHARACTERS + 1 - len(opening)]
    return [("text", opening)]


def _said(message: Message) -> str:
    calls = (
        json.dumps(call["function"], ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    )
    return "\n".join(filter(None, [message.get(REASONING[0]), message["content"], *calls]))


def _shortened(text: str) -> str:
    return json.dumps(text[:_CHARACTERS], ensure_ascii=False) + "..." * (len(text) > _CHARACTERS)
