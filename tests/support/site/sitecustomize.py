"""Run by each process of the tests, to spare it the garbage collector.

At its usual pace that takes a fifth of an import, and as much again when Python exits.
"""

import atexit
import gc
import os
import sys

_modules = 0


def freeze_imports(phase, _):
    """Or the collection with which Accelerate begins a training would walk all of them.

    It may freeze a model too, so pytest's workers and the forks, which test freeing, do without.
    """
    global _modules
    if phase == "stop" and len(sys.modules) > _modules + 100:
        _modules = len(sys.modules)
        gc.freeze()


gc.set_threshold(100_000, 20, 20)
gc.callbacks.append(freeze_imports)
atexit.register(gc.freeze)
if "TESTS_HIDE_EXTRAS" in os.environ:
    sys.modules.update(datasets=None, deepspeed=None, peft=None)
