"""The helpers that training scripts import from optimum-habana, under the same names."""

import os
import warnings
from typing import Any

from packaging.version import Version

from optimum_gaudi_ext.integrations import optimum_habana
from optimum_gaudi_ext.planning.messages import report
from optimum_gaudi_ext.runtime import sdk
from optimum_gaudi_ext.training.flags.startup import seed_without_loading

__all__ = ["adapt_transformers_to_gaudi", "check_optimum_habana_min_version", "set_seed", "warn0"]

_MATCHED_RELEASE = "1.21.2"


def set_seed(seed: int) -> None:
    """Seed Python, NumPy, torch and the HPU. It may come before the training arguments."""
    seed_without_loading(seed)


def check_optimum_habana_min_version(min_version: str) -> None:
    """Warn if the script asks for a later optimum-habana than the one whose flags we take."""
    if Version(min_version) > Version(_MATCHED_RELEASE):
        notice = (
            f"This script asks for optimum-habana {min_version}, and this package has the flags "
            f"of {_MATCHED_RELEASE}. If the script needs no later one, drop this check."
        )
        report([notice])


def adapt_transformers_to_gaudi() -> None:
    """Put optimum-habana's models in place, where it can run. Stock models need no such step."""
    if sdk.is_installed() and optimum_habana.is_available():
        optimum_habana.adapt_models()


def warn0(
    message: str, category: type[Warning] | None = None, stacklevel: int = 2, *, state: Any = None
) -> None:
    """`warnings.warn`, in the first process only. `state` may be Accelerate's."""
    rank = os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0"))
    is_first = rank == "0" if state is None else state.is_main_process
    if is_first:
        warnings.warn(message, category, stacklevel=stacklevel)
