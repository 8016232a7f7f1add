"""Puts a LoRA adapter on a model."""

import copy
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.job import Job, Lora
from optimum_gaudi_ext.finetune.model.lora_targets import default_targets, named_targets
from optimum_gaudi_ext.modeling.usage import skeleton_of


def with_lora(model: Any, lora: Lora | None) -> Any:
    return with_adapter(model, lora and lora_config(model, lora))


def lora_config(model: Any, lora: Lora, all_layers: bool = False) -> Any:
    """The one that the flags describe. `all_layers` was the default of earlier releases."""
    from peft import LoraConfig

    alpha: Any = lora.alpha or 2 * lora.rank
    if lora.targets:
        targets = named_targets(model, lora.targets)
    elif all_layers:
        targets = {"target_modules": "all-linear"}
    else:
        targets = default_targets(model, lora.rank, alpha)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=alpha,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        **targets,
    )


def with_adapter(model: Any, config: Any) -> Any:
    """A skeleton stays one."""
    if config is None:
        return model
    from peft import get_peft_model

    is_skeleton = all(weight.is_meta for weight in model.parameters())
    with as_flag_errors("LoRA's flags: "), torch.device("meta") if is_skeleton else nullcontext():
        return get_peft_model(model, copy.deepcopy(config))


def overruled_flags(job: Job, adapted: Any, checkpoint: Path) -> list[str]:
    """What to say of flags that differ from the config of an adapter that is resumed."""
    lora, config, own = job.lora, adapted.active_peft_config, {}
    assert lora
    if lora.rank != config.r:
        own["lora_rank"] = str(config.r)
    if lora.alpha not in (None, config.lora_alpha):
        own["lora_alpha"] = f"{config.lora_alpha:g}"
    if job.lora_targets:
        asked = with_lora(skeleton_of(adapted.get_base_model()), lora)
        if (layers := _adapted_layers(adapted)) != _adapted_layers(asked):
            own["lora_targets"] = " ".join(sorted({name.rpartition(".")[2] for name in layers}))
    return [
        f"--{flag} has no effect: the adapter in {checkpoint} keeps its own, {value}. For another "
        "adapter, start anew."
        for flag, value in own.items()
    ]


def _adapted_layers(adapted: Any) -> set[str]:
    return {*adapted.targeted_module_names, *adapted.targeted_parameter_names}
