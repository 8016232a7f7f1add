"""What `gaudi-ext train` is asked to do, beside the training arguments."""

import importlib.util
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from optimum_gaudi_ext.finetune.data.columns import ROLES, Columns
from optimum_gaudi_ext.finetune.data.reading import Data
from optimum_gaudi_ext.planning.messages import GaudiError

_OF_LORA = ("lora_alpha", "lora_targets", "load_in_4bit", "merge")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float | None = None  # Unset, twice the rank.
    targets: tuple[str, ...] = ()  # Unset, each linear layer but the head.
    in_4bit: bool = False
    merge: bool = False


@dataclass(frozen=True)
class Job:
    model: str
    data: Data
    eval_data: Data | None = None
    length: int | None = None  # Unset, it comes from the data.
    lora: Lora | None = None
    dtype: str | None = None
    chat_template: str | None = None
    sample_length: int = 0
    given: Collection[str] = ()  # The flags that the user set.


def read_job(flags: Any, given: Collection[str]) -> Job:
    """Refuses what our own flags can't mean."""
    for name, least in (("max_length", 2), ("sample_length", 0), ("lora_rank", 0)):
        if (value := getattr(flags, name)) is not None and value < least:
            raise GaudiError(f"--{name} must be {least} or more, not {value}.")
    columns = Columns(**{role: getattr(flags, f"{role}_column") for role in ROLES})
    lora = _read_lora(flags)
    eval_data = Data(flags.eval_data, columns, None, flags.encoding) if flags.eval_data else None
    data = Data(flags.data, columns, eval_data, flags.encoding)
    if flags.encoding and not any(one and one.has_text_files for one in (data, eval_data)):
        data.stats.note("--encoding has no effect on this data, which is in no file of text.")
    rest = (flags.dtype, flags.chat_template, flags.sample_length, given)
    return Job(flags.model, data, eval_data, flags.max_length, lora, *rest)


def _read_lora(flags: Any) -> Lora | None:
    if flags.lora_alpha is not None and not 0 < flags.lora_alpha < float("inf"):
        raise GaudiError(f"--lora_alpha must be a number above 0, not {flags.lora_alpha}.")
    if not flags.lora_rank:
        if name := next((name for name in _OF_LORA if getattr(flags, name)), None):
            raise GaudiError(f"--{name} is for a LoRA run. Add --lora_rank 16, or drop it.")
        return None
    if not importlib.util.find_spec("peft"):
        raise GaudiError("--lora_rank needs the peft extra: pip install peft.")
    targets = ",".join(flags.lora_targets or ["all"]).replace(",", " ").split()
    if not targets:
        raise GaudiError("--lora_targets is empty. Name layers, such as q_proj v_proj.")
    named = () if targets in (["all"], ["all-linear"]) else tuple(targets)
    return Lora(flags.lora_rank, flags.lora_alpha, named, flags.load_in_4bit, flags.merge)
