"""What DeepSpeed and FSDP need from the trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import transformers.trainer
from accelerate import DistributedType
from torch.distributed.fsdp import FSDPModule, StateDictType
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.integrations import zero_shards
from optimum_gaudi_ext.integrations.deepspeed import promote_to_leaves
from optimum_gaudi_ext.integrations.zero3_checkpointing import mend_checkpointing
from optimum_gaudi_ext.modeling import weights
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.secrets import without_secrets
from optimum_gaudi_ext.planning.speed import SpeedFlags
from optimum_gaudi_ext.runtime.attributes import swapped


def prepare(model: torch.nn.Module, accelerator: Any, flags: SpeedFlags) -> list[str]:
    """Returns what to tell the user."""
    _use_stock_layer_names(getattr(accelerator.state, "fsdp_plugin", None), model)
    allow_checkpointing(model, accelerator)
    if flags.use_zero3_leaf_promotion and not promote_to_leaves(model):
        return [f"--use_zero3_leaf_promotion finds no layers in {type(model).__name__}. Drop it."]
    return []


def allow_checkpointing(model: torch.nn.Module, accelerator: Any) -> None:
    if getattr(accelerator.deepspeed_plugin, "zero_stage", None) == 3:
        mend_checkpointing(model)


def choose_regions(accelerator: Any) -> list[str]:
    """In compile mode. Returns what to tell the user."""
    plugin = accelerator.state.dynamo_plugin
    if (
        accelerator.is_fsdp2
    ):  # Its hooks around each block would cut a whole graph into more pieces.
        plugin.use_regional_compilation = True
    elif accelerator.distributed_type == DistributedType.FSDP and plugin.use_regional_compilation:
        plugin.use_regional_compilation = False  # Accelerate's copy of the model would recurse.
        return [
            "Regional compilation is not used: under FSDP 1, Accelerate can only compile the whole "
            "model. Set version 2 in the FSDP config."
        ]
    return []


def set_up(args: Any, handler: Any, uses_fsdp: bool) -> list[str]:
    """Returns what to tell the user."""
    _save_whole_zero3_models(args.deepspeed_plugin)
    if uses_fsdp and args.device.type == "hpu":
        handler.add_callback(ReduceBySum())
    if args.fsdp and not uses_fsdp:
        return ["--fsdp shards nothing on the CPU: this is DDP. Drop the flag."]
    return []


def cast_weights(model: torch.nn.Module, plan: Plan, accelerator: Any) -> None:
    """DeepSpeed casts them only if its config, which the plan does not read, names a precision."""
    if (
        plan.device == "hpu"
        and accelerator.deepspeed_plugin
        and accelerator.mixed_precision == "no"
    ):
        plan = replace(plan, trained_weights="fp32")
    weights.cast_weights(model, plan)


@contextmanager
def batches_resized(args: Any, accelerator: Any) -> Iterator[None]:
    """DeepSpeed's config has its own copy of the sizes, which the arguments filled in."""
    config = getattr(accelerator.deepspeed_plugin, "deepspeed_config", {})
    rows, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    sizes = {"train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": steps}
    sizes["train_batch_size"] = rows * steps * args.world_size
    before = {name: config[name] for name in sizes if name in config}
    config.update({name: sizes[name] for name in before})
    try:
        yield
    finally:
        config.update(before)


def zero_shards_split_anew() -> swapped:
    """The Trainer starts DeepSpeed and loads its checkpoint in one method, with no hook between."""
    stock = getattr(transformers.trainer, "deepspeed_load_checkpoint", None)

    def load(engine: Any, checkpoint: str, *rest: Any, **named: Any) -> Any:
        with zero_shards.split_anew(engine, checkpoint) as folder:
            return stock(engine, folder, *rest, **named)  # type: ignore[misc]

    return swapped(transformers.trainer, "deepspeed_load_checkpoint", load)


def whole_fsdp_state(accelerator: Any) -> AbstractContextManager[None]:
    """With any other kind of state, `save_model` writes nothing."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    whole = StateDictType.FULL_STATE_DICT
    return swapped(plugin, "state_dict_type", whole) if plugin else nullcontext()


def uncompiled(model: Any, accelerator: Any) -> Any:
    """FSDP 1 lies within the compiled wrapper. The other engines lie around it, and need it."""
    if accelerator.is_fsdp2 or accelerator.distributed_type == DistributedType.DEEPSPEED:
        return model
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def forget_secrets(engine: Any) -> None:
    """DeepSpeed has read its config by now, and writes this copy into each checkpoint."""
    if isinstance(getattr(engine, "config", None), dict):
        engine.config = without_secrets(engine.config)


def saves_zero_shards(engine: Any) -> bool:
    """Then every rank writes DeepSpeed's own files, and there is no model file to replace."""
    return bool(
        engine is not None
        and engine.zero_optimization_stage() == 3
        and not engine.zero_gather_16bit_weights_on_model_save()
    )


def check_before_training(accelerator: Any, model: Any, loads: bool, only_evaluated: bool) -> None:
    """Refuse what the engines would get wrong in this call of `train()`."""
    if only_evaluated:
        raise GaudiError(
            "evaluate() has started DeepSpeed for inference, and that engine can't train. Use "
            "--eval_on_start instead."
        )
    fsdp = getattr(accelerator.state, "fsdp_plugin", None)
    in_shards = fsdp and fsdp.state_dict_type != StateDictType.FULL_STATE_DICT
    if in_shards and not accelerator.is_fsdp2 and loads and hasattr(model, "peft_config"):
        raise GaudiError(
            "Under FSDP 1, Accelerate does not load a PEFT adapter from a sharded checkpoint, so "
            "resuming and --load_best_model_at_end would lose it. Set version 2 in --fsdp_config."
        )


def _save_whole_zero3_models(plugin: Any) -> None:
    """Unless the config says otherwise. Without it there is no file for `from_pretrained`."""
    if plugin is not None and plugin.zero_stage == 3:
        settings = plugin.deepspeed_config["zero_optimization"]
        if "stage3_gather_fp16_weights_on_model_save" not in settings:
            settings.setdefault("stage3_gather_16bit_weights_on_model_save", True)


def _use_stock_layer_names(plugin: Any, model: torch.nn.Module) -> None:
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
