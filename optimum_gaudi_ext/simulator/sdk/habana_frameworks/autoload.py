"""The entry point that `import torch` runs."""

import importlib
import os


def __autoload() -> None:
    unless_lazy = "0" if os.environ.get("PT_HPU_LAZY_MODE") == "1" else "1"
    if os.environ.get("PT_HPU_AUTOLOAD", unless_lazy) != "0":
        importlib.import_module("habana_frameworks.torch")
