"""Turns the simulator on, for this process or for another."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from optimum_gaudi_ext.simulator.build import SimulatorError, native_library

SDK_FOLDER = Path(__file__).parent / "sdk"


def environment(base: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return `base` (default: `os.environ`) for a new process that is to see a simulated Gaudi.

    The stand-in SDK comes first on that process's path, so a real one is never imported.
    """
    variables = dict(os.environ if base is None else base)
    path = [str(SDK_FOLDER), variables.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    variables["CUDA_VISIBLE_DEVICES"] = ""  # A Gaudi host has no GPU for libraries to prefer.
    return variables


def activate() -> None:
    """Give this process and its children a simulated Gaudi. Call it before importing torch."""
    for module in ("torch", "habana_frameworks"):
        if module in sys.modules:
            raise SimulatorError(
                f"The simulated Gaudi must be turned on before {module} is imported. "
                "Start the script with `gaudi-ext rehearse`."
            )
    card_count()
    native_library()
    os.environ.update(environment())
    sys.path.insert(0, str(SDK_FOLDER))
    importlib.invalidate_caches()


def card_count() -> int:
    """How many cards the simulated host has."""
    value = os.environ.get("GAUDI_SIMULATOR_CARDS", "8")
    if not value.isdecimal():
        raise SimulatorError(f"GAUDI_SIMULATOR_CARDS must be a whole number, not {value!r}.")
    return int(value)
