"""What DeepSpeed, FSDP and self-managing models need from the trainer."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.parallel.parameters import UNMARKED, Marks, marks_of, trainable_parameters
from optimum_gaudi_ext.planning.messages import GaudiError


def read_marks(model: torch.nn.Module, arguments: Any) -> dict[str, Marks]:
    """Let the model freeze what it wants. By name, as a move or FSDP makes new parameters."""
    trainable_parameters(model)
    weights = dict(model.named_parameters())
    if split := [name for name, w in weights.items() if getattr(w, "model_parallel", False)]:
        raise GaudiError(
            f"{split[0]} is marked model_parallel, and the trainer would average its gradient "
            "with the other ranks' parts. Write the loop yourself, with start_deepspeed(mpu=...)."
        )
    marks = {name: marks_of(w) for name, w in weights.items() if marks_of(w) != UNMARKED}
    plugin = arguments.deepspeed_plugin
    if marks and plugin and {"optimizer", "scheduler"} & plugin.deepspeed_config.keys():
        raise GaudiError(
            f"{next(iter(marks))} is marked lr_scale or no_weight_decay, which the DeepSpeed "
            "config's own optimizer and scheduler would ignore. Take those out of the config."
        )
    return marks


def require_sound_start(trainer: Any, resumes: bool, has_stepped: bool) -> None:
    """Refuse what the engines would get wrong in this call of `train()`."""
    if trainer.is_deepspeed_enabled and trainer.deepspeed is not None and not has_stepped:
        raise GaudiError(
            "evaluate() has started DeepSpeed for inference, and that engine can't train. Use "
            "--eval_on_start instead."
        )
    first_fsdp = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    loads = resumes or trainer.args.load_best_model_at_end
    if first_fsdp and loads and hasattr(trainer.model, "peft_config"):
        raise GaudiError(
            "Under FSDP 1, Accelerate does not load a PEFT adapter from a checkpoint, so resuming "
            "and --load_best_model_at_end would lose it. Set version 2 in --fsdp_config."
        )


def save_whole_zero3_models(plugin: Any) -> None:
    """Unless the config says otherwise. Without it there is no file for `from_pretrained`."""
    if plugin is not None and plugin.zero_stage == 3:
        settings = plugin.deepspeed_config["zero_optimization"]
        if "stage3_gather_fp16_weights_on_model_save" not in settings:
            settings.setdefault("stage3_gather_16bit_weights_on_model_save", True)


def use_stock_layer_names(plugin: Any, model: torch.nn.Module) -> None:
    """Old FSDP configs name optimum-habana's classes, such as `GaudiLlamaDecoderLayer`."""
    if names := getattr(plugin, "transformer_cls_names_to_wrap", None):
        present = {type(module).__name__ for module in model.modules()}
        plugin.transformer_cls_names_to_wrap = [
            name if name in present else name.removeprefix("Gaudi")
            for name in (names.split(",") if isinstance(names, str) else names)
        ]


def reduce_by_sum(model: torch.nn.Module) -> None:
    """FSDP 2 averages gradients with `ReduceOp.AVG`, which hccl lacks."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


class ReduceBySum(TrainerCallback):
    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        reduce_by_sum(model)
