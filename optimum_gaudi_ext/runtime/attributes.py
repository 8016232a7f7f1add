"""Sets an attribute for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    before, inherited = getattr(owner, name, None), name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited and name in vars(owner):
            delattr(owner, name)
        else:
            setattr(owner, name, before)
