"""Work that libraries repeat at each tiny training, and that no test is about."""

import functools
import gc
import importlib.metadata
import weakref


def remember_metadata():
    """Accelerate parses a package's metadata each time that it asks if the package is there."""
    importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)


def stop_freezing_imports():
    """See sitecustomize.py, which may have been imported under two names."""
    gc.callbacks[:] = [f for f in gc.callbacks if getattr(f, "__name__", "") != "freeze_imports"]


def skip_finalizers_so_far():
    """At its exit, each fork would take torch's thousands of operators out again, one by one."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
