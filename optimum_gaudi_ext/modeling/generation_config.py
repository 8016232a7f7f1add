"""Saves a model whose generation config Transformers reads, but won't write again."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from optimum_gaudi_ext.runtime.attributes import swapped


class _AsItIs:
    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def save_pretrained(self, folder: str | Path) -> None:
        try:
            self._config.save_pretrained(folder)
        except ValueError:
            self._config.to_json_file(Path(folder, GENERATION_CONFIG_NAME))


def any_generation_config_saved(model: Any) -> AbstractContextManager[None]:
    """Around `model.save_pretrained`, which stops at a `temperature` without `do_sample`.

    Many published configs have such a setting, and servers use it, so it is kept as it is.
    """
    config = getattr(model, "generation_config", None)
    return swapped(model, "generation_config", _AsItIs(config)) if config else nullcontext()
