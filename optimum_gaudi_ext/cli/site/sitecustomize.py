"""`gaudi-ext run` puts this folder on PYTHONPATH, for each Python that its program starts."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    last = max(index for index, folder in enumerate(sys.path) if os.path.abspath(folder) == here)
    spec = PathFinder.find_spec(__name__, sys.path[last + 1 :])
    if spec and spec.loader:
        sys.modules[__name__] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


try:
    _run_the_one_that_this_hides()
finally:
    if importlib.util.find_spec("optimum_gaudi_ext"):
        importlib.import_module("optimum_gaudi_ext.cli.child").start()
    elif importlib.util.find_spec("transformers"):
        print(
            f"gaudi-ext: warning: {sys.executable} lacks optimum-gaudi-ext, so what it runs gets "
            "none of the Gaudi classes. Install the package there too.",
            file=sys.stderr,
        )
