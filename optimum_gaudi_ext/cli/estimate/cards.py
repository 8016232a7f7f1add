"""What each card holds and computes."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Card:
    name: str
    usable: float  # In bytes.
    flops: float  # A second in bf16, as Intel states them.


_USABLE_SHARE = 94.62 / 96  # As Gaudi 2 logs it. We found no such log of a Gaudi 3.

CARDS = {
    "gaudi2": Card("gaudi2", 96 * GIB * _USABLE_SHARE, 432e12),
    "gaudi3": Card("gaudi3", 128 * GIB * _USABLE_SHARE, 1835e12),
}
