from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Decision(Generic[T]):
    """A value, why it was chosen, and a notice if it is not what the user asked for."""

    value: T
    reason: str
    notice: str | None = None
