"""The entry point that `import torch` runs."""

import importlib
import os

from optimum_gaudi_ext.simulator import events


def __autoload() -> None:
    events.torch_has_loaded()
    unless_lazy = "0" if os.environ.get("PT_HPU_LAZY_MODE") == "1" else "1"
    if os.environ.get("PT_HPU_AUTOLOAD", unless_lazy) != "0":
        importlib.import_module("habana_frameworks.torch")
