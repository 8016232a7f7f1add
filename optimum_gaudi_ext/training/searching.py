"""The trainer's part in searches: `gaudi-ext sweep`, and its own `hyperparameter_search()`."""

import math
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_utils import HPSearchBackend, TrainOutput
from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.integrations.trial_reports import (
    in_a_sweep,
    require_a_real_trial,
    send_report,
)
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.fields import GaudiFields
from optimum_gaudi_ext.training.model_setup import ModelSetupMixin
from optimum_gaudi_ext.training.removed_flags import REMOVED
from optimum_gaudi_ext.training.stopping import StoppingMixin

_SETTLED_EARLY = (
    *(GaudiFields.__dataclass_fields__.keys() - TrainingArguments.__dataclass_fields__.keys()),
    *REMOVED,
    *("bf16", "fp16", "use_cpu", "torch_compile", "torch_compile_backend", "torch_compile_mode"),
)


class ReportToSweep(TrainerCallback):
    def on_evaluate(
        self, args: Any, state: Any, control: Any, *_: Any, metrics: Any = None, **__: Any
    ) -> None:
        final = state.global_step >= state.max_steps or control.should_training_stop
        send_report(metrics or {}, state.global_step, bool(final))


class _TrialEnded(Exception):
    """Leaves `train()` without ending the search."""


class SearchMixin(StoppingMixin, ModelSetupMixin):
    """Outermost of the trainer's parts."""

    def evaluation_loop(self, *positional: Any, **keywords: Any) -> Any:
        if in_a_sweep():  # A callback, since subclasses replace `evaluate()` but still call those.
            self.pop_callback(ReportToSweep)
            self.add_callback(ReportToSweep)
        return super().evaluation_loop(*positional, **keywords)

    def train(self, *positional: Any, **keywords: Any) -> TrainOutput:
        require_a_real_trial(self.args)
        try:
            return super().train(*positional, **keywords)
        except _TrialEnded:
            return TrainOutput(self.state.global_step, math.nan, {})

    def _on_nan(self, finding: str) -> None:
        if self.hp_search_backend != HPSearchBackend.OPTUNA or self.args.continue_on_nan:
            return super()._on_nan(finding)
        self._planner.report_anew([f"{finding} This trial fails, and the search goes on."])
        self.objective = math.nan  # Which Optuna records as a failure.
        self.callback_handler.on_train_end(self.args, self.state, self.control)
        raise _TrialEnded

    def _hp_search_setup(self, trial: Any) -> None:
        if self.hp_search_backend != HPSearchBackend.OPTUNA or trial is None:
            return super()._hp_search_setup(trial)
        self._restore_ties()  # The parent makes a new accelerator, which reads them anew.
        space: Any = self.hp_space
        values = _checked(space(trial))
        if "warmup_steps" in values:  # The parent would cast a share to the old value's type, int.
            self.args.warmup_steps = values["warmup_steps"]
        self.hp_space = lambda _: values
        try:
            super()._hp_search_setup(trial)
        finally:
            self.hp_space = space
        self.gaudi_plan = self._planner.plan(self.args, self.gaudi_config)  # `optim` may be new.
        return None

    def _report_to_hp_search(self, trial: Any, step: int, metrics: dict[str, float]) -> None:
        """Only the first rank has the study. The others would train on, and wait for ever."""
        searching = self.hp_search_backend == HPSearchBackend.OPTUNA and trial is not None
        if not searching or self.args.world_size == 1:
            return super()._report_to_hp_search(trial, step, metrics)
        from optuna import TrialPruned

        try:
            super()._report_to_hp_search(trial, step, metrics)
        except TrialPruned:
            torch.distributed.broadcast_object_list([True])
            raise
        pruned = [False]
        torch.distributed.broadcast_object_list(pruned, src=0)
        if pruned[0]:
            self.callback_handler.on_train_end(self.args, self.state, self.control)
            raise _TrialEnded
        return None


def _checked(sampled: dict[str, Any]) -> dict[str, Any]:
    """A trial's values are set on finished arguments, where some would have no effect."""
    values = dict(sampled)
    if "warmup_ratio" in values:
        values.setdefault("warmup_steps", min(values.pop("warmup_ratio"), math.nextafter(1, 0)))
    if late := [name for name in values if name in _SETTLED_EARLY]:
        raise GaudiError(
            f"{late[0]} is read when the arguments are made, so hyperparameter_search() can't "
            "search it. `gaudi-ext sweep` can: each of its trials is a new process."
        )
    return values
