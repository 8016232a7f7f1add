"""Loads the model that a job names."""

import copy
import functools
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import is_offline_mode, snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import find_adapter_config_file

from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.model import companions
from optimum_gaudi_ext.finetune.model.merging import merge_in_place
from optimum_gaudi_ext.finetune.model.stored_weights import loads_from
from optimum_gaudi_ext.modeling.usage import is_tied, tower_weights, without_weights
from optimum_gaudi_ext.planning.messages import GaudiError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_AN_ADAPTER = (
    "--model {} is a LoRA adapter. Name its base model, with --resume_from_checkpoint to go on "
    "training it, or with --merge too to merge it."
)


class LanguageModel:
    """Refuses a model that can't do the job, before its weights are fetched."""

    def __init__(self, name: str, length: int | None = None, revision: str | None = None) -> None:
        """A resumed run names the `revision` that it began with."""
        if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
            raise GaudiError(_AN_ADAPTER.format(name))
        self.name, self.revision = name, revision
        self.config = config = self._load(AutoConfig)
        self.folder = Path(str(cached_file(name, "config.json", revision=revision))).parent
        if not os.path.isdir(name):  # The cache names a folder after its commit.
            self.revision = self.folder.name
        adapter = is_peft_available() and find_adapter_config_file(name, revision=self.revision)
        self.has_adapter = bool(adapter)
        if adapter and not os.path.isdir(name):  # The weights would be another repository's.
            raise GaudiError(_AN_ADAPTER.format(name))
        self.trains_towers = False  # As a run of an earlier release must go on doing.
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

    def companions(self, tokenizer: Any) -> companions.Files:
        patterns = [*companions.PATTERNS, *tokenizer.vocab_files_names.values()]
        files: companions.Files = {}
        asked: set[str] = set()
        while patterns:
            if not os.path.isdir(self.name) and not is_offline_mode():
                with as_flag_errors(f"--model {self.name} can't be loaded: "):
                    snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
            files |= companions.read(self.folder, patterns)
            asked.update(patterns, files)
            patterns = sorted(companions.code_named_by(files) - asked)
        return files

    @functools.cached_property
    def _classes(self) -> tuple[Any, Any, Any]:
        """The class that trains, its config, and a skeleton of the named class if that is another.

        A language model trains without its towers, where Transformers can load it so.
        """
        config, kind = self.config, type(self.config)
        causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
        if causal.config_class is not config.sub_configs.get("text_config"):
            return causal, config, None
        text = copy.deepcopy(config.get_text_config())
        if self.is_quantized:
            text.quantization_config = config.quantization_config
        whole: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, causal)
        if whole is causal or whole.__name__ not in (config.architectures or ()):
            return causal, text, None
        published = self._built(whole, config)
        text.tie_word_embeddings = is_tied(published)
        if loads_from(self._built(causal, text), published):
            return causal, text, published
        return whole, config, None

    def published(self) -> Any:
        """A skeleton of the class that the config names, if we train only its language model."""
        return self._classes[2]

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """Of the model that trains, with no weights."""
        return self._with_frozen_towers(self._built(*self._classes[:2], dtype))

    def _built(self, model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return without_weights(model_class, copy.deepcopy(config))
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
        model_class, options["config"], _ = self._classes
        if self.has_adapter:  # Which `from_pretrained` puts on it.
            model = self._load(model_class, dtype=dtype, **options)
            self._take_in_adapter(model)
            return self._with_frozen_towers(model)
        model, found = self._load(model_class, dtype=dtype, output_loading_info=True, **options)
        if missing := [n for n, _ in model.named_parameters() if n in found["missing_keys"]]:
            raise GaudiError(
                f"--model {self.name} lacks {len(missing)} of the weights of a "
                f"{type(model).__name__}, such as {missing[0]}, so they would be random. Name a "
                "whole causal language model."
            )
        for layer in model.modules():
            # Or an evaluation on the CPU repacks it for a kernel that passes no gradient.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return self._with_frozen_towers(model)

    def _take_in_adapter(self, model: Any) -> None:
        if not all(config.peft_type == "LORA" for config in model.peft_config.values()):
            raise GaudiError(f"--model {self.name} holds an adapter that is not LoRA's.")
        merge_in_place(model)
        del model.peft_config, model._hf_peft_config_loaded
        fixed = {n for n, weight in self.skeleton().named_parameters() if not weight.requires_grad}
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in fixed)

    def _with_frozen_towers(self, model: Any) -> Any:
        """DeepSpeed and FSDP would decay their weights, and hold moments for them."""
        for name, weight in model.named_parameters():
            if not self.trains_towers and name in self._towers:
                weight.requires_grad_(False)
        return model

    @functools.cached_property
    def _towers(self) -> set[str]:
        return tower_weights(self._built(*self._classes[:2]))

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
    new = sorted(set(endings) - set(stops))
    if new and len(endings) == 1:  # Some servers and scripts ask only the tokenizer.
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new[0])
    of_texts = set(_listed(tokenizer.eos_token_id)) - {*stops, *new}
    if new or of_texts:
        model.generation_config.eos_token_id = [*new, *of_texts, *stops]
    return list(tokenizer.convert_ids_to_tokens(new))


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
