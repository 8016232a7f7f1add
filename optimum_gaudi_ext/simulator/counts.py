"""What the simulated device has counted."""

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Counts:
    """Totals since the stand-in SDK loaded. They say nothing about speed on a card."""

    operators: int = 0
    host_reads: int = 0
    graph_cuts: int = 0
    distinct_graphs: int = 0
    pending_operators: int = 0


def loaded_device() -> Any:
    return sys.modules.get("habana_frameworks.torch._device")


def read_counts() -> Counts:
    """Return this process's counts, all zero until the stand-in SDK has loaded."""
    device = loaded_device()
    return Counts() if device is None else Counts(*device.native.counts())
