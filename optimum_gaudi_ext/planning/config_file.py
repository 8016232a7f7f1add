"""Finds and reads `gaudi_config.json`, on disk or on the Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.planning.messages import GaudiError

CONFIG_NAME = "gaudi_config.json"
MAX_BYTES = 1_000_000


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    return (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None
        and not name.lower().endswith(".json")
        and not os.path.exists(name)
    )


def locate(name: str | os.PathLike[str], **hub_options: Any) -> Path:
    if not isinstance(name, str | os.PathLike) or name == "":
        raise GaudiError(
            f"A Gaudi config is named by a file, a folder or a Hub name, not by {name!r}. "
            "Give the trainer no config to get the defaults."
        )
    if is_hub_name(name):
        return _download(str(name), hub_options)
    path = Path(os.path.expanduser(name))
    return path / CONFIG_NAME if os.path.isdir(path) else path


def _download(name: str, hub_options: dict[str, Any]) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, CONFIG_NAME, **hub_options))
    except Exception as error:  # Each release of the Hub's client has its own HTTP library.
        cause = " ".join(str(error).split())
        raise GaudiError(
            f"{name!r} is no local file or folder, and its {CONFIG_NAME} could not be had from "
            f"the Hub or its local cache ({type(error).__name__}: {cause})\n"
            "Name a local file instead, or drop --gaudi_config_name to get the defaults."
        ) from error


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Errors leave it to the caller to name the file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GaudiError(f"it can't be read ({error.strerror}).") from error
    if len(content) > MAX_BYTES:
        raise GaudiError("it is over 1 MB, so it can't be a Gaudi config.")
    try:
        # Given bytes, the parser detects a BOM and UTF-16 itself.
        values = json.loads(content, object_pairs_hook=_without_contradictions)
    except json.JSONDecodeError as error:
        raise GaudiError(
            f"it is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})."
        ) from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise GaudiError(f"it is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(values, dict):
        raise GaudiError(f"it must hold a JSON object, {{...}}, not a {type(values).__name__}.")
    return values


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise GaudiError(f"{key!r} appears twice, with different values. Keep one.")
    return values
