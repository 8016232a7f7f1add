"""What a layout of records declares, and what its reader is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_gaudi_ext.finetune.data.records.cells import as_text, parsed
from optimum_gaudi_ext.finetune.data.records.kinds import Pair, Text
from optimum_gaudi_ext.finetune.data.records.messages import Message, read_messages
from optimum_gaudi_ext.finetune.data.records.names import Roles


@dataclass(frozen=True)
class Cells:
    """One record's values, each under the name that its layout has for that column."""

    where: str  # Such as "a.csv, line 3". Each error opens with it.
    record: Mapping[str, Any]  # All of its columns, by the names in the file.
    names: Roles

    def value(self, column: str) -> Any:
        """None for an optional column that the record lacks."""
        return self.record[self.names[column]] if column in self.names else None

    def text(self, column: str) -> str:
        return as_text(self.where, self.names.get(column, column), self.value(column))

    def parsed(self, column: str) -> Any:
        """A list or an object, even from a table, which holds it as text."""
        return parsed(self.where, self.names.get(column, column), self.value(column))

    def messages(self, column: str) -> list[Message]:
        """In any spelling that is known, such as OpenAI's or ShareGPT's."""
        return read_messages(self.where, self.names.get(column, column), self.value(column))


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # Each has a "role" and a "content". The assistant's are learnt,
    first_learnt: int = 0  # from this one on.


@dataclass(frozen=True, eq=False)
class Layout:
    columns: tuple[str, ...]  # A record has this layout if it has all of them.
    read: Callable[[Cells], Text | Pair | Conversation]
    optional: tuple[str, ...] = ()
    other_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Of its columns.
    repeated_in_text: bool = False  # Whether a column "text" beside these only repeats them.

    def spellings(self, columns: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        return {column: (column, *self.other_names.get(column, ())) for column in columns}
