"""The SDK's disk cache of compiled graphs, so that a restarted job does not compile again."""

import importlib.metadata
import os
from pathlib import Path

from optimum_gaudi_ext.runtime import environment

VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
_MAX_MEGABYTES = 8192


def turn_on() -> None:
    """Use a folder in the user's cache, unless the user set the variable or has no such folder."""
    if VARIABLE in os.environ:
        return
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        release = importlib.metadata.version("habana-torch-plugin")
        folder = cache / "optimum-gaudi-ext" / "recipes" / release
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, importlib.metadata.PackageNotFoundError):
        return
    # Commas separate the fields. Release 1.19 takes three, and later ones allow a fourth.
    if os.access(folder, os.W_OK) and "," not in str(folder):
        environment.write({VARIABLE: f"{folder},false,{_MAX_MEGABYTES}"})
