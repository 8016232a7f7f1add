from dataclasses import dataclass
from enum import Enum

Format = Enum("Format", ["E4M3", "E5M2", "HYBRID"])


@dataclass(frozen=True)
class DelayedScaling:
    margin: int = 0
    interval: int = 1
    fp8_format: Format = Format.E5M2
    amax_history_len: int = 1
    amax_compute_algo: str = "most_recent"
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)
    reduce_amax: bool = True
