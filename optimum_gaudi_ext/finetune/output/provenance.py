"""What a checkpoint records of the job that made it, and what a resume makes of that."""

import contextlib
import datetime
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from optimum_gaudi_ext.checkpoints import manifest
from optimum_gaudi_ext.finetune.data.tokens.sequences import TokenizationOptions
from optimum_gaudi_ext.finetune.job import Dtype
from optimum_gaudi_ext.finetune.mode import History
from optimum_gaudi_ext.finetune.output import run_file
from optimum_gaudi_ext.planning.inputs import Mode

# In the trainer's state, so that it is saved with each checkpoint and goes wherever that does.
_KEY = "gaudi-ext train"
# What a checkpoint means by a key that it lacks, as its release did not write it.
_UNRECORDED = {"packs_windows": False, "one_shape": False}
_OF_FIRST_RELEASE = {"first_release": True, "length": 128, "dtype": "fp32"}


@dataclass(frozen=True)
class Provenance:
    """A run keeps what it began with. The defaults are a new run's, and the names are stored."""

    date: str = field(default_factory=lambda: datetime.date.today().isoformat())
    revisions: dict[str, str] = field(default_factory=dict)  # The Hub's commit of the model.
    length: int | None = None
    dtype: Dtype | None = None
    one_shape: bool | None = None  # Whether all batches have the same.
    mode: Mode | None = None
    fell_back: bool = False  # From compile mode.
    # Digests: of the rows, the held-out rows, and the weights under a LoRA adapter.
    rows: str | None = None
    held_out: str | None = None
    base: str | None = None
    # How earlier releases trained.
    first_release: bool = False
    second_release: bool = False
    packs_windows: bool = True
    trains_all_layers: bool = False  # The optimizer has every weight, and LoRA every linear layer.

    @property
    def history(self) -> History | None:
        """None for a new run, and for one from another program's checkpoint."""
        return None if self.one_shape is None else History(self.mode, self.fell_back)

    @property
    def recipe(self) -> TokenizationOptions:
        return TokenizationOptions(
            datetime.date.fromisoformat(self.date),
            first_release=self.first_release,
            second_release=self.second_release,
            length=self.length,
            rows=self.rows,
        )


def read_provenance(checkpoints: Iterable[Path]) -> Provenance:
    """Takes those that the run may resume from, the likeliest first."""
    if not (found := next(filter(None, map(_read, checkpoints)), None)):
        return Provenance()
    checkpoint, state = found
    run = run_file.read(checkpoint.resolve().parent)
    facts: dict[str, Any] = {"trains_all_layers": True, "rows": run.get("data")}
    if recorded := _recorded(state.get("stateful_callbacks")):
        facts |= _UNRECORDED | {"second_release": not recorded.get("first_release")} | recorded
    elif _is_of_first_release(checkpoint, state, run):
        facts |= _UNRECORDED | _OF_FIRST_RELEASE
    return Provenance(**{f.name: facts[f.name] for f in fields(Provenance) if f.name in facts})


class ProvenanceWriter(TrainerCallback):
    def __init__(self, provenance: Provenance, mode: Callable[[], Mode]) -> None:
        """The `mode` becomes eager if the model fails to compile, in any step or evaluation."""
        self._facts = {key: fact for key, fact in asdict(provenance).items() if fact is not None}
        self._mode, self._compiles = mode, mode() == "compile"
        self._loss_to_repeat: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        held_out = _recorded(state.stateful_callbacks).get("held_out")
        if held_out is None:  # As from 0.1.0. The first evaluation tells whether it is the same.
            logs = (log for log in state.log_history if log["step"] == state.global_step)
            self._loss_to_repeat = next((g["eval_loss"] for g in logs if "eval_loss" in g), None)
        elif held_out != self._facts["held_out"]:
            _forget_the_best(state)
        state.stateful_callbacks[_KEY] = self._facts

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._facts["mode"] = mode = self._mode()
        self._facts["fell_back"] |= self._compiles and mode != "compile"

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


def _is_of_first_release(checkpoint: Path, state: dict[str, Any], run: run_file.Run) -> bool:
    """And not of another program. `train` has always evaluated before its first step."""
    if run and "save_total_limit" not in run:
        return True
    opening = (state.get("log_history") or [{}])[0]
    evaluated = opening.get("step") == 0 and "eval_loss" in opening
    return evaluated and (checkpoint / manifest.NAME).exists()


def _recorded(callbacks: dict[str, Any] | None) -> dict[str, Any]:
    return dict((callbacks or {}).get(_KEY, {}))
