"""Run by each process of the tests, to spare it the garbage collector.

At its usual pace that takes a fifth of an import, and as much again when Python exits.
"""

import atexit
import gc

gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)
