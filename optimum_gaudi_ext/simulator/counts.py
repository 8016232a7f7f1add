"""What the simulated device has counted."""

import sys
import threading
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Counts:
    """Totals since the stand-in SDK loaded. They say nothing about speed on a card."""

    operators: int = 0
    host_reads: int = 0
    graph_cuts: int = 0
    distinct_graphs: int = 0
    pending_operators: int = 0
    compiled_operators: int = 0
    compiled_graphs: int = 0


@dataclass
class CompilerTotals:
    """The stand-in `hpu_backend` keeps these, as the native device can't tell who calls it."""

    operators: int = 0
    graphs: int = 0
    # Tracing computes small constants on the device, which is no work of a step.
    traced_operators: int = 0
    traced_reads: int = 0


compiler_totals = CompilerTotals()
threads_in_graph: set[int] = set()


def is_in_compiled_graph() -> bool:
    """Whether this thread is running a graph of `hpu_backend`. Tracing one is not running it."""
    return threading.get_ident() in threads_in_graph


def loaded_device() -> Any:
    return sys.modules.get("habana_frameworks.torch._device")


def read_counts() -> Counts:
    """Return this process's counts, all zero until the stand-in SDK has loaded."""
    device = loaded_device()
    if device is None:
        return Counts()
    counts = Counts(*device.native.counts())
    return replace(
        counts,
        operators=counts.operators - compiler_totals.traced_operators,
        host_reads=counts.host_reads - compiler_totals.traced_reads,
        compiled_operators=compiler_totals.operators,
        compiled_graphs=compiler_totals.graphs,
    )
