"""An adapter's files, which name its layers as the class in the base's config does.

Of a model with towers, such as Qwen3.5, we train only the language model, whose class has other
names for the same layers. Servers load the whole class, and skip the names that it lacks.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.model.lora_targets import listed
from optimum_gaudi_ext.modeling.usage import decoder_name, name_of
from optimum_gaudi_ext.planning.messages import GaudiError

CONFIG, _WEIGHTS, _PEFT = "adapter_config.json", "adapter_model.safetensors", "base_model.model."


class AdapterFiles:
    def __init__(self, base: LanguageModel) -> None:
        self._published, self._prefixes = base.published(), {}
        if self._published is not None:
            self._prefixes = dict(zip(*map(_ends, (base.skeleton(), self._published)), strict=True))
        self._backwards = {new: old for old, new in self._prefixes.items()}

    def trained_name(self, key: str) -> str:
        """Of a tensor in the files. Release 0.2.0 wrote the trained names, and those stay."""
        if not key.startswith(_PEFT):
            return key
        return _PEFT + _renamed(key.removeprefix(_PEFT), self._backwards)

    def first_config(self, checkpoints: Iterable[Path]) -> tuple[Path, Any] | None:
        """One that is saved in shards has none, and the trainer names any damage."""
        for checkpoint in checkpoints:
            with suppress(OSError, ValueError):
                json.loads((checkpoint / CONFIG).read_bytes())
                break
        else:
            return None
        return checkpoint, self.config(checkpoint)

    def config(self, folder: Path) -> Any:
        """For the class that trains."""
        from peft import LoraConfig, PeftConfig

        with as_flag_errors(f"{folder / CONFIG} can't be read: "):
            config: Any = PeftConfig.from_pretrained(str(folder))
        if not isinstance(config, LoraConfig):
            raise GaudiError(f"{folder} holds an adapter that is not LoRA's.")
        if isinstance(targets := config.target_modules, set):
            config.target_modules = {_renamed(name, self._backwards) for name in targets}
        config.inference_mode, config.base_model_name_or_path = False, None
        return config

    def bind(self, adapted: Any) -> None:
        """Has the PEFT model read and write such files."""
        mapping = {f"^{re.escape(new)}": old for new, old in self._backwards.items()}
        load = adapted.load_adapter

        def load_adapter(folder: str, *positional: Any, **options: Any) -> Any:
            loaded = load(folder, *positional, key_mapping=mapping, **options)
            if loaded.missing_keys:
                raise GaudiError(
                    f"PEFT finds no {loaded.missing_keys[0]} in {folder}, so that part of the "
                    "adapter would be lost. Check --model, or start anew with other --lora_targets."
                )
            return loaded

        adapted.load_adapter = load_adapter
        if not self._prefixes:
            return
        layers = [_renamed(name, self._prefixes) for name in adapted.targeted_module_names]
        names = {name.rpartition(".")[2] for name in layers}
        usual = adapted.save_pretrained

        def save_pretrained(folder: str | Path, **options: Any) -> None:
            usual(folder, **options)
            file, settings = Path(folder, _WEIGHTS), json.loads(Path(folder, CONFIG).read_bytes())
            tensors = {
                _PEFT + _renamed(key.removeprefix(_PEFT), self._prefixes): tensor.clone()
                for key, tensor in load_file(file).items()
            }
            save_file(tensors, file, metadata={"format": "pt"})
            settings["target_modules"] = listed(sorted(names), layers, self._published)
            Path(folder, CONFIG).write_text(json.dumps(settings, indent=2))

        adapted.save_pretrained = save_pretrained


def _ends(model: Any) -> tuple[str, str]:
    return f"{name_of(model.get_output_embeddings(), model)}.", decoder_name(model)


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    old = next((old for old in prefixes if f"{name}.".startswith(old)), None)
    return name if old is None else (prefixes[old] + f"{name}.".removeprefix(old))[:-1]
