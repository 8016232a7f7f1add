"""The three layouts whose columns the flags can name: a text, a prompt's completion, and a chat."""

import re
from typing import Any

from optimum_gaudi_ext.finetune.data.records.alpaca import ALPACA
from optimum_gaudi_ext.finetune.data.records.cells import as_text
from optimum_gaudi_ext.finetune.data.records.kinds import Pair, Text
from optimum_gaudi_ext.finetune.data.records.layout import Cells, Conversation, Layout
from optimum_gaudi_ext.finetune.data.records.names import first_of_each
from optimum_gaudi_ext.planning.messages import GaudiError

_OPENS_LIKE_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def _read_pair(cells: Cells) -> Pair | Conversation:
    if _hold_messages([cells.value("prompt"), cells.value("completion")]):
        before = cells.messages("prompt")
        return Conversation([*before, *cells.messages("completion")], len(before))
    pair = Pair(cells.where, cells.text("prompt"), cells.text("completion"))
    _refuse_half_a_prompt(cells, pair.prompt)
    return pair


def _hold_messages(values: list[Any]) -> bool:
    in_cells = all(isinstance(value, str) and _OPENS_LIKE_CHAT.match(value) for value in values)
    return in_cells or any(isinstance(value, list) for value in values)


def _refuse_half_a_prompt(cells: Cells, prompt: str) -> None:
    """The answer to "Translate this" would be learnt with nothing to translate."""
    if (used := cells.names["prompt"]).strip().lower() != "instruction":
        return
    for name in first_of_each(ALPACA.spellings(ALPACA.optional), list(cells.record)).values():
        text = as_text(cells.where, name, str(cells.record[name] or "")).strip()
        if name not in cells.names.values() and text not in ("[]", "nan") and text not in prompt:
            raise GaudiError(
                f"{cells.where}: the completion would be learnt without the text in {name!r}, "
                f"which belongs to {used!r}. Drop the column flags, or delete {name!r}."
            )


TEXT = Layout(("text",), lambda cells: Text(cells.where, [cells.text("text")]))
PAIR = Layout(("prompt", "completion"), _read_pair)
CHAT = Layout(
    ("messages",),
    lambda cells: Conversation(cells.messages("messages")),
    other_names={"messages": ("conversations", "conversation")},
)
