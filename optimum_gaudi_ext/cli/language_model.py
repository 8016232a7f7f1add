"""Loads what `gaudi-ext train --model` names."""

import copy
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from optimum_gaudi_ext.planning.messages import GaudiError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class LanguageModel:
    """Refuses a model that can't do the job, before its weights are fetched."""

    def __init__(self, name: str, length: int | None = None, revision: str | None = None) -> None:
        """A resumed run names the `revision` that it began with."""
        if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
            raise GaudiError(
                f"--model {name} is a LoRA adapter. Name its base model, with "
                "--resume_from_checkpoint to go on training it, or with --merge too to merge it."
            )
        self.name, self.revision = name, revision
        self.config = config = self._load(AutoConfig)
        if not (revision or os.path.isdir(name)):  # The cache names a folder after its commit.
            self.revision = Path(str(cached_file(name, "config.json"))).parent.name
        kind, causal = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        # An encoder such as BERT loads as a causal model too, and then sees the tokens to predict.
        encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if (encoder and not getattr(config, "is_decoder", 0)) or (
            config.is_encoder_decoder or kind not in causal
        ):
            raise GaudiError(
                f"--model {name} is a {config.model_type}, not a causal language model."
            )
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.positions: int | None = positions if (positions or 0) > 0 else None
        if length and self.positions and length > self.positions:
            raise GaudiError(
                f"--max_length {length} is more than the {positions} that {name} takes."
            )

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    def tokenizer(self) -> Any:
        tokenizer = self._load(AutoTokenizer)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # Made up from the config.
            raise GaudiError(f"--model {self.name} has no tokenizer. Save one into its folder.")
        return tokenizer

    def stops(self) -> list[int]:
        """The tokens at which the model stops generating, as it is stored."""
        with suppress(OSError, ValueError):
            stored = GenerationConfig.from_pretrained(self.name, revision=self.revision or "main")
            return _listed(stored.eos_token_id)
        return _listed(GenerationConfig.from_model_config(self.config).eos_token_id)

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """With no weights. Not through `from_config`, which ZeRO-3 would shard."""
        config = copy.deepcopy(self.config)
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        usual = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with torch.device("meta"):
                return model_class(config)
        except Exception as error:
            raise GaudiError(
                f"--model {self.name} can't be built from its config: {error}"
            ) from error
        finally:
            torch.set_default_dtype(usual)

    def load(self, dtype: torch.dtype | str, in_4bit_on: torch.device | None = None) -> Any:
        options: dict[str, Any] = {}
        if in_4bit_on:  # Each weight is quantized on its way there.
            options |= {"device_map": {"": in_4bit_on}, "use_kernels": False}
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        model = self._load(AutoModelForCausalLM, dtype=dtype, **options)
        for layer in model.modules():
            # Or an evaluation on the CPU repacks it for a kernel that passes no gradient.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return model

    def _load(self, auto_class: Any, **options: Any) -> Any:
        return load(auto_class, "--model", self.name, revision=self.revision or "main", **options)


def load(auto_class: Any, flag: str, name: str, **options: Any) -> Any:
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise GaudiError(f"{flag} {name} can't be loaded: there is no such folder.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The Hub, the tokenizers and safetensors each have their own.
        raise GaudiError(f"{flag} {name} can't be loaded: {error}") from error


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
