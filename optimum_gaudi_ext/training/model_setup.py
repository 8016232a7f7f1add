"""Readies the trainer's model for the device and the engine, before it moves there."""

from typing import Any

import torch

from optimum_gaudi_ext.integrations.deepspeed import promote_to_leaves
from optimum_gaudi_ext.modeling.rotary_angles import keep_angles_in_fp32
from optimum_gaudi_ext.modeling.weights import cast_weights
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.training import context_checks, engines, models
from optimum_gaudi_ext.training.context_parallel import use_ulysses
from optimum_gaudi_ext.training.fp8 import convert_linear_layers
from optimum_gaudi_ext.training.layers import fuse_layers, unfuse_layers
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class ModelSetupMixin(GaudiTrainerBase):
    _has_training_data: bool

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
        self._speed = self._planner.speed(self.args, self.gaudi_plan, model, self._generates)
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
            keep_angles_in_fp32(model)
        if attention == FUSED_ATTENTION:
            fuse_layers(model)
        elif attention:
            unfuse_layers(model)
        if trained:
            if self._uses_fp8:
                convert_linear_layers(model)
            self._ties = models.Ties(model)
            self._ready_for_engines(model)
            # Before the move, so that the card holds one copy. Evaluation needs no fp32 weights.
            if self._has_training_data or self.args.pure_bf16:
                cast_weights(model, self.gaudi_plan)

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

    def _set_up_engines(self) -> None:
        if self.args.context_parallel_size > 1:
            context_checks.check_trainer(self)
        engines.save_whole_zero3_models(self.args.deepspeed_plugin)
        if self.is_fsdp_enabled and self.gaudi_plan.device == "hpu":
            self.add_callback(engines.ReduceBySum())
        if self.args.fsdp and not (self.is_fsdp_enabled or self.is_fsdp_xla_enabled):
            self._planner.report(["--fsdp shards nothing on the CPU: this is DDP. Drop the flag."])
