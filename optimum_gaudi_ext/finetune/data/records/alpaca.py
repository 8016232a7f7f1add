"""Alpaca's and Dolly's records, joined as LLaMA-Factory joins them."""

import itertools
from typing import Any

from optimum_gaudi_ext.finetune.data.records.cells import as_text
from optimum_gaudi_ext.finetune.data.records.layout import Cells, Conversation, Layout
from optimum_gaudi_ext.planning.messages import GaudiError


def _read(cells: Cells) -> Conversation:
    parts = map(cells.text, ("instruction", "input", "context"))
    prompt = "\n".join(text for text in parts if text.strip())
    name, history = cells.names.get("history", ""), cells.parsed("history") or []
    if not (isinstance(history, list) and all(_is_a_pair(turn) for turn in history)):
        raise GaudiError(
            f'{cells.where}: {name!r} must hold pairs, as in [["question", "answer"]], not '
            f"{history!r:.60}."
        )
    texts = [as_text(cells.where, name, text) for turn in history for text in turn]
    texts += [prompt, cells.text("output")]
    roles = itertools.cycle(("user", "assistant"))
    return Conversation([{"role": next(roles), "content": text} for text in texts if prompt])


def _is_a_pair(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2


ALPACA = Layout(
    ("instruction", "output"),
    _read,
    optional=("input", "context", "history"),
    other_names={"output": ("response",)},
    repeated_in_text=True,
)
