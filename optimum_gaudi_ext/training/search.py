"""The trainer's part in searches: `gaudi-ext sweep`, and its own `hyperparameter_search()`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback
from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.integrations.trial_reports import send_report
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.flags.fields import GaudiFields
from optimum_gaudi_ext.training.flags.removed import REMOVED

_READ_EARLY = (
    *(GaudiFields.__dataclass_fields__.keys() - TrainingArguments.__dataclass_fields__.keys()),
    *REMOVED,
    *("bf16", "fp16", "use_cpu", "torch_compile", "torch_compile_backend", "torch_compile_mode"),
)


class ReportToSweep(TrainerCallback):
    """A callback, since subclasses replace `evaluate()` but still call those."""

    def on_evaluate(
        self, args: Any, state: Any, control: Any, *_: Any, metrics: Any = None, **__: Any
    ) -> None:
        final = state.global_step >= state.max_steps or control.should_training_stop
        send_report(metrics or {}, state.global_step, bool(final))


class PrunedOnFirstRank(Exception):
    """Leaves `train()` on the other ranks, without ending the search."""


def apply_sampled(sampled: dict[str, Any], args: Any) -> dict[str, Any]:
    """Returns the values for the stock trainer to set. Some would have no effect by now."""
    values = dict(sampled)
    if "warmup_ratio" in values:
        values.setdefault("warmup_steps", min(values.pop("warmup_ratio"), math.nextafter(1, 0)))
    if late := [name for name in values if name in _READ_EARLY]:
        raise GaudiError(
            f"{late[0]} is read when the arguments are made, so hyperparameter_search() can't "
            "search it. `gaudi-ext sweep` can: each of its trials is a new process."
        )
    if "warmup_steps" in values:  # The stock trainer would cast a share to the old type, int.
        args.warmup_steps = values["warmup_steps"]
    return values


def report_on_all_ranks(report: Callable[[], None]) -> None:
    """Only the first rank has the study. The others would train on, and wait for ever."""
    from optuna import TrialPruned

    try:
        report()
    except TrialPruned:
        torch.distributed.broadcast_object_list([True])
        raise
    pruned = [False]
    torch.distributed.broadcast_object_list(pruned, src=0)
    if pruned[0]:
        raise PrunedOnFirstRank
