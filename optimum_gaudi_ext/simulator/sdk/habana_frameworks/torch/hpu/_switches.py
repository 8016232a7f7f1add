"""Process-wide switches. They are remembered, and change no count."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = [
    "disable_dynamic_shape",
    "enable_dynamic_shape",
    "enable_recompute_sdp",
    "get_dynamic_shape_status",
    "sdp_kernel",
    "setDeterministic",
]

recompute_sdp = True
dynamic_shapes = os.environ.get("PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES", "0") in ("1", "true")


def enable_dynamic_shape() -> None:
    global dynamic_shapes
    dynamic_shapes = True


def disable_dynamic_shape() -> None:
    global dynamic_shapes
    dynamic_shapes = False


def get_dynamic_shape_status() -> bool:
    return dynamic_shapes


def setDeterministic(val: bool) -> None:
    """DeepSpeed 0.16 calls it. The simulator always is."""


def enable_recompute_sdp(enabled: bool) -> None:
    global recompute_sdp
    recompute_sdp = enabled


@contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    before = recompute_sdp
    enable_recompute_sdp(enable_recompute)
    try:
        yield
    finally:
        enable_recompute_sdp(before)
