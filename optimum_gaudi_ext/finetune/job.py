"""What a fine-tune is asked to do, and what it gives back. Both are plain data."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from optimum_gaudi_ext.planning.messages import GaudiError

RUN_FILE = ".gaudi-run.json"  # It describes the job, in the job's output folder.
_OF_LORA = ("lora_alpha", "lora_targets", "load_in_4bit", "merge")

Dtype = Literal["bf16", "fp32"]
Saved = Literal["model", "LoRA adapter", "merged model"]


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float | None = None  # Unset, twice the rank.
    targets: tuple[str, ...] = ()  # Unset, each linear layer but the head.
    in_4bit: bool = False
    merge: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    """Each field has the name and the meaning of a flag of `gaudi-ext train`."""

    model: str = "distilbert/distilgpt2"
    data: tuple[str, ...] | None = None  # Unset, the Python manual.
    eval_data: tuple[str, ...] | None = None  # Unset, a sample of `data` is held out.
    encoding: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    chat_template: str | None = None
    max_length: int | None = None  # Unset, it comes from the data.
    dtype: Dtype | None = None
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    load_in_4bit: bool = False
    merge: bool = False
    sample_length: int = 0
    # The fields of `GaudiTrainingArguments` that are chosen. The others are fitted to the job.
    training: Mapping[str, Any] = field(default_factory=dict, repr=False)  # It may hold a token.
    flags_file: str | None = None  # If the job was read from one. It must not be written over.

    def __post_init__(self) -> None:
        for name in ("data", "eval_data", "lora_targets"):
            if isinstance(value := getattr(self, name), str):
                raise GaudiError(f"{name} takes a tuple of names, such as {(value,)}.")
        for name, least in (("max_length", 2), ("sample_length", 0), ("lora_rank", 0)):
            if (value := getattr(self, name)) is not None and value < least:
                raise GaudiError(f"--{name} must be {least} or more, not {value}.")
        if self.dtype not in (None, "bf16", "fp32"):
            raise GaudiError(f"--dtype must be bf16 or fp32, not {self.dtype}.")
        self._check_lora()

    def _check_lora(self) -> None:
        if self.lora_alpha is not None and not 0 < self.lora_alpha < float("inf"):
            raise GaudiError(f"--lora_alpha must be a number above 0, not {self.lora_alpha}.")
        if not self.lora_rank:
            if name := next((name for name in _OF_LORA if getattr(self, name)), None):
                raise GaudiError(f"--{name} is for a LoRA run. Add --lora_rank 16, or drop it.")
        elif not importlib.util.find_spec("peft"):
            raise GaudiError("--lora_rank needs the peft extra: pip install peft.")
        elif self.lora_targets and not self._targets:
            raise GaudiError("--lora_targets is empty. Name layers, such as q_proj v_proj.")

    @property
    def _targets(self) -> tuple[str, ...]:
        return tuple(",".join(self.lora_targets).replace(",", " ").split())

    @property
    def lora(self) -> Lora | None:
        if not self.lora_rank:
            return None
        named = () if self._targets in (("all",), ("all-linear",)) else self._targets
        return Lora(self.lora_rank, self.lora_alpha, named, self.load_in_4bit, self.merge)

    @property
    def saves(self) -> Saved:
        return "merged model" if self.merge else "LoRA adapter" if self.lora_rank else "model"

    @property
    def flags(self) -> dict[str, Any]:
        """All that was chosen, by the flags' names."""
        return without_defaults(
            {name: getattr(self, name) for name in DEFAULTS} | {**self.training}
        )

    def with_training(self, **changes: Any) -> "Job":
        return replace(self, training={**self.training, **changes})


# Of the flags that are no training arguments.
DEFAULTS = {f.name: f.default for f in fields(Job) if f.name not in ("training", "flags_file")}


def without_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if (name, value) not in DEFAULTS.items()}


@dataclass(frozen=True)
class Result:
    folder: Path  # It opens with `from_pretrained`.
    saved: Saved
    steps: int
    loss_before: float  # On the held-out rows. Of a resumed run, at its checkpoint.
    loss_after: float
    samples: tuple[str, ...] = ()  # A held-out prompt and two answers, if `sample_length` asks.
