"""Keeps the paths of this machine out of what a job uploads to the Hub."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers.integrations.integration_utils import TensorBoardCallback

from optimum_gaudi_ext.runtime.files import write_atomically
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

ADAPTER = "adapter"  # A folder: beside merged weights, `from_pretrained` would apply it again.


def name_base(model: Any, public: bool) -> None:
    """An adapter names its base model: by its whole path, so that it opens from any folder."""
    if os.path.isdir(model.name_or_path):
        path = os.path.abspath(model.name_or_path)
        model.name_or_path = model.config.name_or_path = Path(path).name if public else path


def point_to_base(adapter: str, base: str) -> None:
    """After the upload, so that the adapter opens here too."""
    if os.path.isdir(base):
        file = Path(adapter, "adapter_config.json")
        config = {**json.loads(file.read_bytes()), "base_model_name_or_path": os.path.abspath(base)}
        write_atomically(file, json.dumps(config, indent=2).encode())


def upload_merged(folder: Path, repository: str, arguments: GaudiTrainingArguments) -> None:
    """The trainer would save its adapter there again, and upload that."""
    HfApi(token=arguments.hub_token).upload_folder(
        repo_id=repository,
        folder_path=folder,
        revision=arguments.hub_revision,
        ignore_patterns=[".*", "_*", "checkpoint-*", f"{ADAPTER}/*"],
    )


class PublicTensorBoard(TensorBoardCallback):
    """TensorBoard's files hold the flags, and are uploaded with the model."""

    def on_train_begin(self, args: Any, *positional: Any, **keywords: Any) -> None:
        shown, text = copy.copy(args), json.dumps(_without_paths(args.to_dict()), indent=2)
        shown.to_json_string = lambda: text
        super().on_train_begin(shown, *positional, **keywords)  # type: ignore[no-untyped-call]


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_paths, value))
    is_path = isinstance(value, str) and (os.path.isabs(value) or os.path.exists(value))
    return Path(value).name if is_path else value
