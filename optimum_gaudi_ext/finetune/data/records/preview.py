"""`--preview`: the data as training would read it."""

import json
from collections.abc import Callable

import xxhash

from optimum_gaudi_ext.finetune.data.reading import Data
from optimum_gaudi_ext.finetune.data.records.kinds import Chat, Pair, Record, Text
from optimum_gaudi_ext.finetune.data.records.messages import REASONING, Message
from optimum_gaudi_ext.finetune.data.records.overlap import Overlap

_RECORDS, _MESSAGES, _CHARACTERS = 3, 8, 300


def preview_both(data: Data, eval_data: Data | None) -> str:
    if not eval_data:
        return preview("Data", data)
    overlap = Overlap(data.stats)
    last = preview("Evaluation data", eval_data, overlap.evaluate_on)
    return "\n\n".join([preview("Data", data, overlap.train_on), last])


def preview(title: str, data: Data, show: Callable[[Record, int], None] | None = None) -> str:
    """Reads to the end, so that it finds any broken line."""
    lines = []
    for number, record in enumerate(data, start=1):
        digest = xxhash.xxh3_64()
        fields = (
            _fields(record, digest)
            if show or number <= _RECORDS or isinstance(record, Text)
            else []
        )
        if show:
            show(record, digest.intdigest())
        if number <= _RECORDS:
            lines.append(f"\nRecord {number} ({record.where})")
            lines += [f"  {label}: {_shortened(text)}" for label, text in fields[:_MESSAGES]]
            lines += [f"  and {len(fields) - _MESSAGES} more"] * (len(fields) > _MESSAGES)
    return "\n".join([data.summary(title), *lines])


def _fields(record: Record, digest: xxhash.xxh3_64) -> list[tuple[str, str]]:
    """Adds all that the record says to the digest."""
    if isinstance(record, Pair):
        digest.update((record.prompt + record.completion).encode())
        return [("prompt", record.prompt), ("completion (learnt)", record.completion)]
    if isinstance(record, Chat):
        said = [(message["role"], _said(message)) for message in record.messages]
        digest.update(ascii([said, record.tools]).encode())
        replies = set(record.replies)
        return [
            (role + " (learnt)" * (index in replies), text)
            for index, (role, text) in enumerate(said)
        ]
    opening = ""
    for part in record.parts:
        digest.update(part.encode(errors="replace"))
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
