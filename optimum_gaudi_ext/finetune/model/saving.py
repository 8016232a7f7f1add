"""Has each save of a run, checkpoints too, stand in for the base model.

The Trainer calls `save_pretrained` of the model and of the tokenizer, so those two are bound anew.
"""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.job import Lora
from optimum_gaudi_ext.finetune.model import companions
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.model.stored_weights import StoredWeights, main_dtype
from optimum_gaudi_ext.modeling.generation_config import any_generation_config_saved
from optimum_gaudi_ext.modeling.usage import is_tied
from optimum_gaudi_ext.planning.messages import GaudiError

_NO_LONGER_TRUE = ("_name_or_path", "transformers_weights")


class Saving:
    """Make it from the model as it was loaded, before the Trainer edits its configs."""

    def __init__(self, base: LanguageModel, model: Any, tokenizer: Any) -> None:
        self._base, self._trained, self._stored = base, tokenizer, base.tokenizer()
        self._files = base.companions(tokenizer)
        self._stops = model.generation_config.eos_token_id
        self._files.setdefault(
            "generation_config.json", model.generation_config.to_json_string().encode()
        )

    def tokenizer(self, beside_config: bool) -> Any:
        """Without the model's config beside it, a tokenizer must name its own class."""
        files = companions.of_tokenizer(self._files, self._stored, self._trained)

        def save_pretrained(folder: str | Path, **options: Any) -> None:
            self._trained.save_pretrained(folder, **options)
            own = () if beside_config else ("tokenizer_config.json", "tokenizer.json")
            companions.write({n: files[n] for n in files if n not in own}, Path(folder))

        tokenizer = copy.copy(self._trained)
        vars(tokenizer)["save_pretrained"] = save_pretrained
        return tokenizer

    def bind(self, model: Any) -> None:
        """For a model that is saved whole."""
        weights = self._weights(model)
        was_untied = is_tied(self._base.skeleton()) and not is_tied(model)
        # Most are widened as they load. One that trains as it is, such as BitNet, saves itself.
        quantized = bool(getattr(model.config, "quantization_config", None))
        name = type(self._base.published() or model).__name__

        def save_pretrained(folder: str | Path, state_dict: Any = None, **options: Any) -> None:
            state = model.state_dict() if state_dict is None else state_dict
            tensors = weights.with_values_of(model, state) if state and not quantized else state
            dtype = main_dtype(tensors) if tensors else model.dtype
            with any_generation_config_saved(model):
                type(model).save_pretrained(
                    model, folder, state_dict=tensors, save_original_format=quantized, **options
                )
            companions.write(self._configs(name, dtype, was_untied, quantized), Path(folder))

        model.save_pretrained = save_pretrained

    def try_out(self, model: Any, arguments: Any, lora: Lora | None) -> None:
        """All of the final save but the writing of weights, so that a fault costs no training."""
        whole, size = not lora or lora.merge, 0
        with (
            tempfile.TemporaryDirectory(prefix="gaudi-save-") as folder,
            as_flag_errors(f"--model {self._base.name} could not be saved again: "),
        ):
            self.tokenizer(whole).save_pretrained(folder)
            if whole:
                model.config.save_pretrained(folder)
                self._configs(type(model).__name__, model.dtype)
                weights = self._weights(model)
                state = self._base.skeleton(model.dtype).state_dict()
                size = sum(
                    tensor.nbytes for tensor in weights.with_values_of(model, state).values()
                )
        if arguments.should_save:
            _check_room(Path(arguments.output_dir), size)

    def remove_other_companions(self, folder: Path) -> None:
        """Those of a model that was saved there before. A loader would take them for ours."""
        if not (folder / "tokenizer_config.json").exists():
            return
        with tempfile.TemporaryDirectory(prefix="gaudi-save-") as ours:
            self.tokenizer(beside_config=True).save_pretrained(ours)
            for pattern in companions.READ_IF_PRESENT:
                for path in folder.glob(pattern):
                    if not (ours / path.relative_to(folder)).exists():
                        path.unlink(missing_ok=True)

    def _weights(self, model: Any) -> StoredWeights:
        return StoredWeights(self._base.folder, model, self._base.is_quantized)

    def _configs(
        self,
        architecture: str,
        dtype: torch.dtype,
        was_untied: bool = False,
        quantized: bool = False,
    ) -> companions.Files:
        name, end = str(dtype).removeprefix("torch."), self._trained.eos_token_id

        def of_part(settings: dict[str, Any], config: Any) -> None:
            for key in _NO_LONGER_TRUE + ("quantization_config",) * (not quantized):
                if settings.get(key):
                    del settings[key]
            settings |= {key: name for key in ("dtype", "torch_dtype") if settings.get(key)}
            if config is self._base.config or config is self._base.config.get_text_config():
                settings |= {"tie_word_embeddings": False} if was_untied else {}
                if end != self._stored.eos_token_id and hasattr(config, "eos_token_id"):
                    old = config.eos_token_id  # Converters take the end token from here.
                    settings["eos_token_id"] = [end, *old] if isinstance(old, list) else end
            for key in config.sub_configs:
                if isinstance(settings.get(key), dict):
                    of_part(settings[key], getattr(config, key))

        def of_model(settings: dict[str, Any]) -> None:
            of_part(settings, self._base.config)
            settings["architectures"] = [architecture]
            if not settings.get("torch_dtype"):
                settings["dtype"] = name

        def of_generation(settings: dict[str, Any]) -> None:
            if self._stops != settings.get("eos_token_id"):
                settings["eos_token_id"] = self._stops

        files = {name: self._files[name] for name in ("config.json", "generation_config.json")}
        companions.edit(files, "config.json", of_model)
        companions.edit(files, "generation_config.json", of_generation)
        return files


def _check_room(folder: Path, size: int) -> None:
    """For the final save. What the folder holds now may be deleted or replaced by then."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    held = sum(path.lstat().st_size for path in folder.glob("checkpoint-*/*"))
    if (free := shutil.disk_usage(existing).free) + held < size:
        raise GaudiError(
            f"--output_dir {folder} has {free / 1e9:.3g} GB free, and the model takes "
            f"{size / 1e9:.3g} GB. Make room, or name a folder on another disk."
        )
