"""`GaudiTrainer` and `GaudiSeq2SeqTrainer`: the stock trainers, plus a few hooks."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import TrainOutput
from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime import sdk
from optimum_gaudi_ext.runtime.saving import portable_pickles
from optimum_gaudi_ext.training.arguments import (
    GaudiArgumentsMixin,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
)
from optimum_gaudi_ext.training.fused import FusedClipping, fused_adamw, split_groups_by_dtype
from optimum_gaudi_ext.training.isolation import engine_variables_held
from optimum_gaudi_ext.training.models import ready_model
from optimum_gaudi_ext.training.trainer_planner import TrainerPlanner
from optimum_gaudi_ext.training.versions import require_trainer_support

if TYPE_CHECKING:
    _StockTrainer = Trainer
else:
    _StockTrainer = object


class CutGraphAfterUpdate(TrainerCallback):
    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        sdk.mark_step()


class GaudiTrainerMixin(_StockTrainer):
    """List this first, before a Transformers trainer class."""

    args: GaudiTrainingArguments
    gaudi_config: GaudiConfig
    gaudi_plan: Plan
    _arguments_class: type[GaudiTrainingArguments] = GaudiTrainingArguments

    def __init__(
        self, *positional: Any, gaudi_config: GaudiConfig | None = None, **keywords: Any
    ) -> None:
        require_trainer_support()
        positional, gaudi_config = _take_positional_config(positional, keywords, gaudi_config)
        call = inspect.signature(super().__init__).bind(*positional, **keywords)
        self.args = call.arguments["args"] = self._checked_arguments(call.arguments.get("args"))
        self._planner = TrainerPlanner(self.args, gaudi_config, self._own_optimizer(call.arguments))
        self.gaudi_config = self._planner.config
        self.gaudi_plan = self._planner.plan(self.args, self.gaudi_config)
        self._fused_clipping = FusedClipping()
        if isinstance(model := call.arguments.get("model"), torch.nn.Module):
            self._planner.report(ready_model(model, self.args, self.gaudi_plan))

        with engine_variables_held(self.args):
            super().__init__(*call.args, **call.kwargs)
        if self.gaudi_plan.mode == "lazy":
            self.add_callback(CutGraphAfterUpdate())

    def _checked_arguments(self, arguments: object) -> GaudiTrainingArguments:
        if arguments is None:
            return self._arguments_class(output_dir="tmp_trainer")
        if not isinstance(arguments, GaudiArgumentsMixin):
            raise GaudiError(
                f"{type(self).__name__} needs {self._arguments_class.__name__}, which choose the "
                f"device and the mode, but got {type(arguments).__name__}. The flags are the same."
            )
        return cast(GaudiTrainingArguments, arguments)

    def _own_optimizer(self, given: Mapping[str, Any]) -> bool:
        """Whether the user chose an optimizer in code."""
        return (
            given.get("optimizers", (None, None))[0] is not None
            or given.get("optimizer_cls_and_kwargs") is not None
            or type(self).get_optimizer_cls_and_kwargs is not Trainer.get_optimizer_cls_and_kwargs
        )

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        accelerator_args = super()._build_accelerator_args(**kwargs)
        if self.gaudi_plan.device == "hpu":  # The Gaudi config can turn bf16 on by itself.
            accelerator_args["mixed_precision"] = self.gaudi_plan.mixed_precision
        return accelerator_args

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        self._planner.report(ready_model(model, self.args, self.gaudi_plan))
        return model

    def train(self, *positional: Any, **keywords: Any) -> TrainOutput:
        # Scripts edit the arguments and the config between making the trainer and this call.
        self.gaudi_plan = self._planner.plan(self.args, self.gaudi_config)
        return super().train(*positional, **keywords)

    def create_optimizer(self, *positional: Any, **keywords: Any) -> torch.optim.Optimizer:
        chosen = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if chosen or not self.gaudi_plan.fused_adam:
            return super().create_optimizer(*positional, **keywords)
        self.optimizer_cls_and_kwargs = fused_adamw(self.args)
        try:
            optimizer = super().create_optimizer(*positional, **keywords)
        finally:
            self.optimizer_cls_and_kwargs = None  # A later search trial has other values.
        split_groups_by_dtype(optimizer)
        return optimizer

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        if self.gaudi_plan.fused_clip_norm:
            norm = self._fused_clipping.clip(model, self.args.max_grad_norm)
            if norm is not None:
                return norm
        return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def training_step(self, *positional: Any, **keywords: Any) -> torch.Tensor:
        loss = super().training_step(*positional, **keywords)
        self._cut_graph()
        return loss

    def prediction_step(self, *positional: Any, **keywords: Any) -> Any:
        outputs = super().prediction_step(*positional, **keywords)
        self._cut_graph()
        return outputs

    def _cut_graph(self) -> None:
        if self.gaudi_plan.mode == "lazy":
            sdk.mark_step()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # First, because the parent ends by pushing the folder to the Hub.
        if self.args.should_save and not self._planner.config_left_on_hub:
            self.gaudi_config.save_pretrained(str(output_dir or self.args.output_dir))
        with portable_pickles():
            super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        with portable_pickles():
            super()._save_checkpoint(model, trial)


def _take_positional_config(
    positional: tuple[Any, ...], keywords: Mapping[str, Any], config: GaudiConfig | None
) -> tuple[tuple[Any, ...], GaudiConfig | None]:
    """optimum-habana's order is `model, gaudi_config, args`; the stock one is `model, args`."""
    if len(positional) < 2:
        return positional, config
    model, second, *rest = positional
    arguments_follow = "args" in keywords or (rest and isinstance(rest[0], TrainingArguments))
    if not isinstance(second, GaudiConfig) and not arguments_follow:
        return positional, config
    if second is not None and config is not None:
        raise TypeError("gaudi_config was given twice, by position and by keyword.")
    return (model, *rest), second or config


class GaudiTrainer(GaudiTrainerMixin, Trainer):
    """`transformers.Trainer`, with graph cuts in lazy mode and the SDK's fused kernels.

    Takes the stock arguments and `gaudi_config`, which may also come second. Without one, the
    config is the one that `args.gaudi_config_name` names, or else the defaults.
    """


class GaudiSeq2SeqTrainer(GaudiTrainerMixin, Seq2SeqTrainer):
    """The same, for `transformers.Seq2SeqTrainer`."""

    _arguments_class = GaudiSeq2SeqTrainingArguments
