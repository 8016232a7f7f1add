"""The marks with which other tools' files say whether a message, or a part of one, is learnt."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from optimum_gaudi_ext.finetune.data.records.cells import parsed
from optimum_gaudi_ext.planning.messages import GaudiError

# OpenAI's, LLaMA-Factory's, Axolotl's two and ms-swift's two.
NAMES = ("weight", "loss_weight", "train", "training", "loss", "loss_scale")
_ON_MESSAGES = ("trainable", "loss_mask", "step_loss_mask")  # A column of such a name is data.
DETAILS = ("train_detail", "training_detail")  # Axolotl's, for ranges of characters.
MARKS = (*NAMES, *_ON_MESSAGES, *DETAILS, "mask", "masked")
_UNSET = ("", "none", "nan")


def as_weight(value: Any) -> int | None:
    """None if it is neither 0 nor 1. A table has only text."""
    word = str(value)[:60].strip().lower()
    with suppress(ValueError):
        if (number := float({"false": "0", "true": "1"}.get(word, word))) in (0, 1):
            return int(number)
    return None


def weight_of(where: str, fields: Mapping[str, Any], whose: str = "a message's") -> int | None:
    """None if it has no mark."""
    found = {}
    if as_weight(fields.get("mask")) is not None:
        raise GaudiError(
            f"{where}: {whose} mask may mean that it is learnt, or that it is not. Write "
            '"train": true or false instead.'
        )
    if as_weight(fields.get("masked")):  # torchtune's, in which false is no mark.
        found["masked"] = 0
    for name in (*NAMES, *_ON_MESSAGES):
        if name not in fields or str(fields[name])[:60].strip().lower() in _UNSET:
            continue
        if (weight := as_weight(fields[name])) is not None:
            found[name] = weight
        else:
            raise GaudiError(
                f"{where}: {whose} {name} must be 1 or true, or else 0 or false for what is not "
                f"learnt, not {fields[name]!r:.60}."
            )
    if len({weight for name, weight in found.items() if name != "loss_scale"}) > 1:  # A factor.
        raise GaudiError(f"{where}: {whose} {' and '.join(found)} contradict each other.")
    return min(found.values(), default=None)


def weights_of_ranges(where: str, fields: Mapping[str, Any], size: int) -> set[int]:
    """Empty if it has none. Their ends are inclusive, and what they leave out is not learnt."""
    for name in DETAILS:
        if (ranges := parsed(where, name, fields.get(name))) is None:
            continue
        try:
            learnt = sorted((r["begin_offset"], r["end_offset"]) for r in ranges if r["train"])
            reached = 0
            for begin, end in learnt:
                reached = max(reached, end + 1) if begin <= reached else reached
        except (LookupError, TypeError) as error:
            raise GaudiError(
                f"{where}: {name!r} must list objects with begin_offset, end_offset and train, not "
                f"{ranges!r:.60}."
            ) from error
        if ranges or weight_of(where, fields) is None:
            return {0} if not learnt else {1} if reached >= size else {0, 1}
    return set()


def one_weight(where: str, weights: Iterable[int | None]) -> int | None:
    """Of a reply whose parts have these."""
    found = {*weights}
    if 0 in found and len(found) > 1:
        raise GaudiError(
            f"{where}: only a part of a reply is marked to be learnt, and this command learns a "
            "reply whole or not at all. Mark all of it alike, or delete the part."
        )
    return 0 if 0 in found else 1 if 1 in found else None
