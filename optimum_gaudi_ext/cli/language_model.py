"""Loads what `gaudi-ext train --model` names."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.pytorch_utils import Conv1D

from optimum_gaudi_ext.cli.train_checks import as_flag_errors
from optimum_gaudi_ext.planning.messages import GaudiError


def load_tokenizer(name: str, length: int) -> Any:
    """Refuses a model that can't do the job, before its weights are fetched."""
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        raise GaudiError(
            f"--model {name} is a LoRA adapter. Name its base model, with --resume_from_checkpoint "
            "to go on training it, or merge the two with PEFT's merge_and_unload()."
        )
    _check_model(name, _load(AutoConfig, name), length)
    return _load(AutoTokenizer, name)


def load_model(name: str) -> Any:
    # Transformers 5 keeps a checkpoint's dtype, and updates vanish in 16-bit weights.
    return _load(AutoModelForCausalLM, name, dtype=torch.float32)


def stop_tokens(name: str) -> list[int]:
    """At which the model stops generating, as it is stored."""
    try:
        config = GenerationConfig.from_pretrained(name)
    except (OSError, ValueError):
        config = GenerationConfig.from_model_config(_load(AutoConfig, name))
    return _listed(config.eos_token_id)


def stop_at(endings: Collection[int], model: Any, tokenizer: Any) -> list[str]:
    """Has the saved model stop where it learnt to end. Returns the tokens that are new to it."""
    stops = _listed(model.generation_config.eos_token_id)
    if new := sorted(set(endings) - set(stops)):
        model.generation_config.eos_token_id = [*new, *stops]
    if new and len(endings) == 1:  # Some servers and scripts ask only the tokenizer.
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new[0])
    return list(tokenizer.convert_ids_to_tokens(new))


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def with_lora(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    with as_flag_errors("--lora_rank: "):
        return get_peft_model(model, config)


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise GaudiError(f"--model {name} can't be loaded: there is no such folder.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The Hub, the tokenizers and safetensors each have their own.
        raise GaudiError(f"--model {name} can't be loaded: {error}") from error


def _check_model(name: str, config: Any, length: int) -> None:
    # An encoder such as BERT loads as a causal model too, and then sees the tokens to predict.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
    if encoder or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise GaudiError(f"--model {name} is a {config.model_type}, not a causal language model.")
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions is not None and 0 < positions < length:
        raise GaudiError(f"--max_length {length} is more than the {positions} that {name} takes.")
