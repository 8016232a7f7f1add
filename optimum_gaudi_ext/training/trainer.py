"""`GaudiTrainer` and `GaudiSeq2SeqTrainer`: the stock trainers, plus a few hooks."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers.trainer import Trainer
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import TrainOutput
from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.integrations.deepspeed import promote_to_leaves
from optimum_gaudi_ext.parallel.parameters import UNMARKED, split_by_marks
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.runtime.saving import portable_pickles
from optimum_gaudi_ext.training import context_checks, engines, models
from optimum_gaudi_ext.training.arguments import (
    GaudiArgumentsMixin,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
)
from optimum_gaudi_ext.training.context_parallel import use_ulysses
from optimum_gaudi_ext.training.distributed_evaluation import DistributedEvaluationMixin
from optimum_gaudi_ext.training.fp8 import convert_linear_layers
from optimum_gaudi_ext.training.fused import FusedClipping, fused_adamw, make_like_torchs
from optimum_gaudi_ext.training.generation import GenerationMixin
from optimum_gaudi_ext.training.isolation import engine_variables_held
from optimum_gaudi_ext.training.layers import fuse_layers, unfuse_layers
from optimum_gaudi_ext.training.loaders import LoaderMixin
from optimum_gaudi_ext.training.sequence_steps import SequenceStepMixin
from optimum_gaudi_ext.training.steps import StepMixin
from optimum_gaudi_ext.training.trainer_planner import TrainerPlanner
from optimum_gaudi_ext.training.versions import require_trainer_support


class GaudiTrainerMixin(LoaderMixin, StepMixin, DistributedEvaluationMixin, SequenceStepMixin):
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
        if isinstance(reference := call.arguments.get("ref_model"), torch.nn.Module):
            self._ready_model(reference, trained=False)

        with engine_variables_held(self.args):
            super().__init__(*call.args, **call.kwargs)
        self._restore_ties()
        self._set_up_figures()
        self._set_up_steps()
        self._set_up_engines()

    def _set_up_engines(self) -> None:
        if self.args.context_parallel_size > 1:
            context_checks.check_trainer(self)
        engines.save_whole_zero3_models(self.args.deepspeed_plugin)
        if self.is_fsdp_enabled and self.gaudi_plan.device == "hpu":
            self.add_callback(engines.ReduceBySum())
        if self.args.fsdp and not (self.is_fsdp_enabled or self.is_fsdp_xla_enabled):
            self._planner.report(["--fsdp shards nothing on the CPU: this is DDP. Drop the flag."])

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

    def _own_optimizer(self, given: Mapping[str, Any]) -> bool:
        """Whether the user chose an optimizer in code."""
        return (
            given.get("optimizers", (None, None))[0] is not None
            or given.get("optimizer_cls_and_kwargs") is not None
            or type(self).get_optimizer_cls_and_kwargs is not Trainer.get_optimizer_cls_and_kwargs
        )

    def create_accelerator_and_postprocess(self) -> None:
        # The first hook that sees the model: TRL and PEFT have made it, and it has not moved yet.
        super().create_accelerator_and_postprocess()
        if self.model is not None:
            self._ready_model(self.model)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        self._ready_model(model)
        return model

    def _ready_model(self, model: torch.nn.Module, trained: bool = True) -> None:
        insisted = self.args.attn_implementation == FUSED_ATTENTION
        can_fuse = models.can_fuse_attention(model, insisted)
        self._speed = self._planner.speed(self.args, self.gaudi_plan, self._generates, can_fuse)
        attention = self._speed.attn_implementation
        if attention and not models.set_attention(model, attention, insisted):
            self._planner.report(
                [
                    f"--attn_implementation {attention} has no effect: {type(model).__name__} "
                    "can't change its attention once it is built. Pass it to from_pretrained()."
                ]
            )
        if self.gaudi_plan.device == "hpu":
            models.turn_off_what_the_hpu_lacks(model)
        if attention == FUSED_ATTENTION:
            fuse_layers(model)
        elif attention:
            unfuse_layers(model)
        if trained:
            if self._uses_fp8:
                convert_linear_layers(model)
            self._ties = models.Ties(model)
            self._ready_for_engines(model)

    def _ready_for_engines(self, model: torch.nn.Module) -> None:
        self._marks = engines.read_marks(model, self.args)
        engines.use_stock_layer_names(getattr(self.accelerator.state, "fsdp_plugin", None), model)
        if self._speed.use_zero3_leaf_promotion and not promote_to_leaves(model):
            name = type(model).__name__
            self._planner.report(
                [f"--use_zero3_leaf_promotion finds no layers in {name}. Drop it."]
            )
        if (size := self.args.context_parallel_size) > 1:
            fused = self._speed.attn_implementation == FUSED_ATTENTION
            use_ulysses(context_checks.check_model(model, size), fused)

    def _restore_ties(self) -> None:
        if self.gaudi_plan.mode == "lazy":
            self._ties.restore()

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        built = super()._build_accelerator_args(**kwargs)
        options = self.args
        if self.gaudi_plan.device == "hpu" and not options.deepspeed:
            # The Gaudi config can turn bf16 on by itself, and fp8 layers work within bf16.
            built["mixed_precision"] = "bf16" if self._uses_fp8 else self.gaudi_plan.mixed_precision
        if options.non_blocking_data_copy:
            built["dataloader_config"].non_blocking = True
        if self.gaudi_plan.mode == "compile":
            if options.compile_dynamic is not None:
                built["dynamo_plugin"].dynamic = options.compile_dynamic
            if options.use_regional_compilation:
                built["dynamo_plugin"].use_regional_compilation = True
        return built

    def train(self, *positional: Any, **keywords: Any) -> TrainOutput:
        # Scripts edit the arguments and the config between making the trainer and this call.
        self.gaudi_plan = self._planner.plan(self.args, self.gaudi_config)
        self._planner.report_late_flags(self.args)
        self._undo_preparation_for_evaluation()
        self._start_steps_anew()
        with self._training_figures():
            return super().train(*positional, **keywords)

    def _undo_preparation_for_evaluation(self) -> None:
        """Accelerate prepares a model once: after `evaluate()` it would skip DDP and compile."""
        model = self.model
        wraps = self.args.world_size > 1 or self.gaudi_plan.mode == "compile"
        if not wraps or self._has_stepped or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return
        if model is not None and self.model_wrapped is not None:
            vars(model).pop("_is_accelerate_prepared", None)
            self.model_wrapped = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)

    def create_optimizer(self, *positional: Any, **keywords: Any) -> torch.optim.Optimizer:
        self._restore_ties()
        if self.optimizer is not None:
            return super().create_optimizer(*positional, **keywords)
        given = self.optimizer_cls_and_kwargs
        if fused := given is None and self.gaudi_plan.fused_adam:
            self.optimizer_cls_and_kwargs = fused_adamw(self.args)
        try:
            optimizer = super().create_optimizer(*positional, **keywords)
        finally:
            self.optimizer_cls_and_kwargs = given  # A later search trial has other values.
        if self._marks and self.model is not None:
            marks = {
                weight: self._marks.get(name.replace("_fsdp_wrapped_module.", ""), UNMARKED)
                for name, weight in self.model.named_parameters()
            }
            optimizer.param_groups[:] = split_by_marks(optimizer.param_groups, marks)
        if fused:
            make_like_torchs(optimizer)
        return optimizer

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        if self.gaudi_plan.fused_clip_norm:
            norm = self._fused_clipping.clip(model, self.args.max_grad_norm)
            if norm is not None:
                return norm
        return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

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


class GaudiSeq2SeqTrainer(GenerationMixin, GaudiTrainerMixin, Seq2SeqTrainer):
    """The same, for `transformers.Seq2SeqTrainer`."""

    _arguments_class = GaudiSeq2SeqTrainingArguments
