"""What a checkpoint of `gaudi-ext train` records of its run, and what a resume makes of that."""

import contextlib
import json
import math
import weakref
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import TrainerCallback

from optimum_gaudi_ext.checkpoints import manifest
from optimum_gaudi_ext.finetune.data.tokens.sequences import TokenizationOptions
from optimum_gaudi_ext.finetune.mode import History
from optimum_gaudi_ext.finetune.output.folder import RUN_FILE
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError

# In the trainer's state, so that it is saved with each checkpoint and goes wherever that does.
_KEY = "gaudi-ext train"


class Provenance(TrainerCallback):
    def __init__(self, checkpoints: Iterable[Path] = ()) -> None:
        """Takes those that the run may resume from, the likeliest first."""
        found = next(filter(None, map(_read, checkpoints)), None)
        self._checkpoint = found[0] if found else None
        self._before = _recorded(found[1].get("stateful_callbacks") if found else None)
        unrecorded = bool(found and not self._before and _is_of_first_release(*found))
        self.first_release: bool = self._before.get("first_release", unrecorded)
        of_second = bool(self._before) and not self.first_release
        self.second_release: bool = self._before.get("second_release", of_second)
        self.day = date.fromisoformat(self._before.get("date", date.today().isoformat()))
        # A run keeps the defaults that it began with. Those of 0.1.0 are not recorded.
        self.length: int | None = self._before.get("length", 128 if unrecorded else None)
        self.dtype: str | None = self._before.get("dtype", "fp32" if unrecorded else None)
        # Earlier releases gave the optimizer every weight, and LoRA every linear layer.
        self.trains_all_layers: bool = self._before.get("trains_all_layers", bool(found))
        # Nor did they pack models with a window, or give all batches one shape.
        is_ours = bool(self._before or unrecorded)
        self.packs_windows: bool = self._before.get("packs_windows", not is_ours)
        self.one_shape: bool | None = self._before.get("one_shape", False if is_ours else None)
        fell_back = self._before.get("fell_back", False)
        self.history = History(self._before.get("mode"), fell_back) if is_ours else None
        self._trainer: Callable[[], Any] = lambda: None
        self._now: dict[str, Any] = {
            "first_release": self.first_release,
            "second_release": self.second_release,
            "packs_windows": self.packs_windows,
            "fell_back": fell_back,
            "date": self.day.isoformat(),
        }
        self._loss_to_repeat: float | None = None

    @property
    def recipe(self) -> TokenizationOptions:
        """For the rows that the run began with."""
        run = _run_beside(self._checkpoint) if self._checkpoint else {}
        return TokenizationOptions(
            self.day,
            first_release=self.first_release,
            second_release=self.second_release,
            length=self.length,
            rows=self._before.get("rows", run.get("data")),
        )

    def revision_of(self, model: str) -> str | None:
        """The commit of the Hub that the run began with."""
        revision: str | None = self._before.get("revisions", {}).get(model)
        return revision

    def record(self, **facts: Any) -> None:
        self._now.update(facts)

    def follow(self, trainer: Any) -> None:
        """Its mode becomes eager if the model fails to compile, in any step or evaluation."""
        self._trainer = weakref.ref(trainer)
        self._compiles = trainer.gaudi_plan.mode == "compile"

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if trainer := self._trainer():
            self._now["mode"] = mode = trainer.gaudi_plan.mode
            self._now["fell_back"] |= self._compiles and mode != "compile"

    def set_base(self, model: Any, name: str, timeout: timedelta) -> None:
        """For LoRA, whose checkpoints don't hold these weights."""
        # Under FSDP, the other ranks may not have loaded any.
        self._now["base"] = digest = CpuGroup(timeout).gather(weights_digest(model))[0]
        if self._before.get("base", digest) != digest:
            raise GaudiError(
                f"The adapter in {self._checkpoint} was trained on other weights than --model "
                f"{name} has now. Name the model that it began with, or start anew: with another "
                "--output_dir or --overwrite_output_dir, and without --resume_from_checkpoint."
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        held_out = _recorded(state.stateful_callbacks).get("held_out")
        if held_out is None:  # As from 0.1.0. The first evaluation tells whether it is the same.
            logs = (log for log in state.log_history if log["step"] == state.global_step)
            self._loss_to_repeat = next((g["eval_loss"] for g in logs if "eval_loss" in g), None)
        elif held_out != self._now["held_out"]:
            _forget_the_best(state)
        state.stateful_callbacks[_KEY] = self._now

    def on_evaluate(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        self.on_step_end()
        expected, self._loss_to_repeat = self._loss_to_repeat, None
        if expected and not math.isclose(keywords["metrics"]["eval_loss"], expected, rel_tol=1e-3):
            _forget_the_best(state)


def _forget_the_best(state: Any) -> None:
    """A loss on other data is no measure for this."""
    state.best_metric = state.best_model_checkpoint = state.best_global_step = None


def _read(checkpoint: Path) -> tuple[Path, dict[str, Any]] | None:
    with contextlib.suppress(OSError, ValueError):  # The trainer names the damage.
        if isinstance(state := json.loads((checkpoint / "trainer_state.json").read_bytes()), dict):
            return checkpoint, state
    return None


def _is_of_first_release(checkpoint: Path, state: dict[str, Any]) -> bool:
    """And not of another program. `train` has always evaluated before its first step."""
    if (run := _run_beside(checkpoint)) and "save_total_limit" not in run:
        return True
    opening = (state.get("log_history") or [{}])[0]
    evaluated = opening.get("step") == 0 and "eval_loss" in opening
    return evaluated and (checkpoint / manifest.NAME).exists()


def _run_beside(checkpoint: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((checkpoint.resolve().parent / RUN_FILE).read_bytes()))
    return {}


def _recorded(callbacks: dict[str, Any] | None) -> dict[str, Any]:
    return dict((callbacks or {}).get(_KEY, {}))


def weights_digest(model: Any) -> str:
    """Of the values alone, since the names and their order change with Transformers."""
    digests = []
    for weight in model.parameters():
        with _whole(weight):
            if not weight.is_meta:
                content = weight.detach().cpu().flatten().view(torch.uint8)
                digests.append(xxhash.xxh3_128_digest(content.numpy().data))
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def _whole(weight: Any) -> Any:
    if not hasattr(weight, "ds_id"):
        return contextlib.nullcontext()
    import deepspeed  # ZeRO-3 has left a part of the weight on each rank.

    return deepspeed.zero.GatheredParameters(weight)
