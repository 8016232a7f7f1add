"""The three kinds of record, whichever format and layout they came in."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from optimum_gaudi_ext.finetune.data.records.messages import (
    Message,
)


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
