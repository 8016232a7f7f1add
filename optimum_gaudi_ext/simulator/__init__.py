"""A stand-in for the Gaudi SDK, with real `hpu:0` tensors on host memory.

It is off until `activate()` or `environment()` puts its `habana_frameworks` first on the path.
"""

from optimum_gaudi_ext.simulator.build import SimulatorError
from optimum_gaudi_ext.simulator.counts import Counts, read_counts
from optimum_gaudi_ext.simulator.switch import activate, environment

__all__ = ["Counts", "SimulatorError", "activate", "environment", "read_counts"]
