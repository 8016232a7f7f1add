"""Run by each process of the tests. At its usual pace, the collector takes a fifth of an import."""

import gc

gc.set_threshold(100_000, 20, 20)
