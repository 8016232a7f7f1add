"""Imports torch and Transformers without deciding anything that the flags should decide."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from optimum_gaudi_ext.runtime import environment, sdk


@contextmanager
def sdk_held_back() -> Iterator[None]:
    """Within this block, imports neither load the SDK nor make torch look for an accelerator.

    `import torch` would load the SDK in its default mode. Without the SDK, Transformers' import
    would make torch remember "no HPU" for good. Neither has a hook, hence the brief patch.
    """
    if not sdk.is_installed() or sdk.is_loaded():
        yield
        return
    if "torch" not in sys.modules:
        with environment.restored("PT_HPU_AUTOLOAD"):
            os.environ["PT_HPU_AUTOLOAD"] = "0"
            importlib.import_module("torch")
    from torch import accelerator

    current_accelerator = accelerator.current_accelerator
    accelerator.current_accelerator = lambda check_available=False: None
    try:
        yield
    finally:
        accelerator.current_accelerator = current_accelerator


def import_transformers() -> None:
    """Import the base classes. Transformers keeps its answers, so later imports don't ask."""
    with sdk_held_back():
        importlib.import_module("transformers.training_args")
        if sdk.is_installed():  # This is where it asks, unless PEFT made it ask just now.
            importlib.import_module("transformers.modeling_utils")
