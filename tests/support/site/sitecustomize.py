"""Run by each process of the tests, to spare it the garbage collector.

At its usual pace that takes a fifth of an import, and as much again when Python exits.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)
if "TESTS_HIDE_EXTRAS" in os.environ:
    sys.modules.update(datasets=None, deepspeed=None, peft=None)
