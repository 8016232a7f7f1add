"""Checks the `.gaudi-rows` of release 0.2.0, whose digests cover only the tokens.

All else in it is believed only as far as the rows and the run's checkpoints bear it out.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from optimum_gaudi_ext.finetune.data.rows import Rows
from optimum_gaudi_ext.finetune.data.tokens.sequences import FIRST, UNLEARNT, Tokens


def is_borne_out(head: dict[str, Any], parts: list[Rows], folder: Path) -> bool:
    length, endings, template = (head["rest"][key] for key in ("length", "endings", "template"))
    if [[len(part), part.digest] for part in parts] != head["parts"]:
        return False
    last_learnt: set[int] = set()
    for row in _each_row(parts):
        if not (len(row) <= length and row[0] & FIRST):
            return False
        is_learnt = row & (UNLEARNT | FIRST) == 0
        last_learnt.update(row[is_learnt & ~np.append(is_learnt[1:], False)].tolist())
    witnesses = list(_checkpoints_made_with(parts[1].digest, folder))
    return any(
        recorded["length"] == length
        and set(endings) <= (_stops(checkpoint) or last_learnt)
        and _has_template(checkpoint, template)
        for checkpoint, recorded in witnesses
    ) or (not witnesses and set(endings) <= last_learnt)


def _each_row(parts: list[Rows]) -> Iterator[Tokens]:
    return (part.tokens_of(index) for part in parts for index in range(len(part)))


def _checkpoints_made_with(held_out: str, folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            recorded = json.loads(file.read_bytes())["stateful_callbacks"]["gaudi-ext train"]
            if recorded["held_out"] == held_out:
                yield file.parent, recorded


def _stops(checkpoint: Path) -> set[int]:
    """An adapter's checkpoint names none."""
    with suppress(OSError, ValueError, LookupError):
        stops = json.loads((checkpoint / "generation_config.json").read_bytes())["eos_token_id"]
        return set(np.ravel(stops).tolist())
    return set()


def _has_template(checkpoint: Path, template: Any) -> bool:
    file = checkpoint / "chat_template.jinja"
    default = template.get("default") if isinstance(template, dict) else template
    return not file.is_file() or file.read_bytes().decode() == default
