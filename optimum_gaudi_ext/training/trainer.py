"""`GaudiTrainer` and `GaudiSeq2SeqTrainer`: the stock trainers, plus a few hooks."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers.trainer import Trainer
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import TrainOutput
from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.modeling.weights import cast_weights, warn_of_narrow_weights
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.arguments import (
    GaudiArgumentsMixin,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
)
from optimum_gaudi_ext.training.checkpoints.workers import Workers
from optimum_gaudi_ext.training.distributed_evaluation import DistributedEvaluationMixin
from optimum_gaudi_ext.training.engines import require_sound_start
from optimum_gaudi_ext.training.fused import FusedClipping
from optimum_gaudi_ext.training.generation import GenerationMixin
from optimum_gaudi_ext.training.hub import private_files_left_out
from optimum_gaudi_ext.training.isolation import engine_variables_held
from optimum_gaudi_ext.training.loaders import LoaderMixin
from optimum_gaudi_ext.training.optimizing import OptimizerMixin
from optimum_gaudi_ext.training.reloading import ReloadingMixin
from optimum_gaudi_ext.training.searching import SearchMixin
from optimum_gaudi_ext.training.sequence_steps import SequenceStepMixin
from optimum_gaudi_ext.training.steps import StepMixin
from optimum_gaudi_ext.training.stopping import StoppingMixin
from optimum_gaudi_ext.training.trainer_planner import TrainerPlanner
from optimum_gaudi_ext.training.versions import require_trainer_support


class GaudiTrainerMixin(
    SearchMixin,
    StoppingMixin,
    OptimizerMixin,
    LoaderMixin,
    StepMixin,
    DistributedEvaluationMixin,
    SequenceStepMixin,
    ReloadingMixin,
):
    """List this first, before a Transformers trainer class."""

    _arguments_class: type[Any] = GaudiTrainingArguments

    def __init__(
        self, *positional: Any, gaudi_config: GaudiConfig | None = None, **keywords: Any
    ) -> None:
        require_trainer_support()
        signature = inspect.signature(super().__init__)
        if list(signature.parameters)[1] == "args":
            positional, gaudi_config = _take_positional_config(positional, keywords, gaudi_config)
        if "tokenizer" in keywords and "processing_class" not in keywords:  # Its name until 5.0.
            keywords["processing_class"] = keywords.pop("tokenizer")
        call = signature.bind(*positional, **keywords)
        self.args = call.arguments["args"] = self._checked_arguments(call.arguments.get("args"))
        self._planner = TrainerPlanner(self.args, gaudi_config, self._own_optimizer(call.arguments))
        self.gaudi_config = self._planner.config
        self.gaudi_plan = self._planner.plan(self.args, self.gaudi_config)
        self._fused_clipping = FusedClipping()
        self._fitted_buckets = {}
        self._workers = Workers()
        self._has_training_data = call.arguments.get("train_dataset") is not None
        if isinstance(reference := call.arguments.get("ref_model"), torch.nn.Module):
            self._ready_model(reference, trained=False)

        with engine_variables_held(self.args):
            super().__init__(*call.args, **call.kwargs)
        self._restore_ties()
        self._set_up_figures()
        self._set_up_steps()
        self._set_up_engines()
        self._set_up_stopping()

    def _checked_arguments(self, arguments: Any) -> Any:
        if arguments is None:
            return self._arguments_class(output_dir="tmp_trainer")
        for_trl = not issubclass(self._arguments_class, GaudiTrainingArguments)
        if not isinstance(arguments, self._arguments_class if for_trl else GaudiArgumentsMixin):
            raise GaudiError(
                f"{type(self).__name__} needs {self._arguments_class.__name__}, which choose the "
                f"device and the mode, but got {type(arguments).__name__}. The flags are the same."
            )
        return arguments

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        built = super()._build_accelerator_args(**kwargs)
        args = self.args
        if self.gaudi_plan.device == "hpu" and not args.deepspeed:
            # The Gaudi config can turn bf16 on by itself, and fp8 layers work within bf16.
            built["mixed_precision"] = "bf16" if self._uses_fp8 else self.gaudi_plan.mixed_precision
        if args.non_blocking_data_copy:
            built["dataloader_config"].non_blocking = True
        if self.gaudi_plan.mode == "compile":
            if args.compile_dynamic is not None:
                built["dynamo_plugin"].dynamic = args.compile_dynamic
            if args.use_regional_compilation:
                built["dynamo_plugin"].use_regional_compilation = True
        return built

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *positional: Any,
        **keywords: Any,
    ) -> TrainOutput:
        require_sound_start(self, bool(resume_from_checkpoint), self._has_stepped)
        # Scripts edit the arguments and the config between making the trainer and this call.
        self.gaudi_plan = self._planner.plan(self.args, self.gaudi_config)
        self._planner.report_late_flags(self.args)
        self._has_training_data = True
        if self.model is not None:
            cast_weights(self.model, self.gaudi_plan)
            if not self.is_deepspeed_enabled:
                warn_of_narrow_weights(self.model, self.gaudi_plan)
            if self._speed.use_hpu_graphs_for_training:  # Recomputation may be on by now.
                self._speed = self._planner.speed(
                    self.args, self.gaudi_plan, self.model, self._generates, self._speed
                )
        self._undo_preparation_for_evaluation()
        self._start_steps_anew()
        with (
            self._termination.held_back(),
            self._claimed_folder(trial) as folder,
            self._resumable(folder, resume_from_checkpoint) as checkpoint,
            self._stoppable(),
            self._training_figures(),
        ):
            output = super().train(checkpoint, trial, *positional, **keywords)
        return output._replace(training_loss=output.metrics["train_loss"]) if checkpoint else output

    def push_to_hub(self, *positional: Any, **keywords: Any) -> Any:
        with private_files_left_out():
            return super().push_to_hub(*positional, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with private_files_left_out():
            super()._push_from_checkpoint(checkpoint_folder)

    def _undo_preparation_for_evaluation(self) -> None:
        """Accelerate prepares a model once: after `evaluate()` it would skip DDP and compile."""
        model = self.model
        wraps = self.args.world_size > 1 or self.gaudi_plan.mode == "compile"
        if not wraps or self._has_stepped or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return
        if model is not None and self.model_wrapped is not None:
            vars(model).pop("_is_accelerate_prepared", None)
            self.model_wrapped = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)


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


class GaudiSeq2SeqTrainer(GenerationMixin, GaudiTrainerMixin, Seq2SeqTrainer):
    """The same, for `transformers.Seq2SeqTrainer`."""

    _arguments_class = GaudiSeq2SeqTrainingArguments
