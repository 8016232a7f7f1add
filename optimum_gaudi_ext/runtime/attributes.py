"""Sets an attribute for the length of one call."""

from typing import Any


class swapped:  # Each step enters several, and a class is quicker than a generator.
    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        owner, name = self._owner, self._name
        self._before, self._inherited = getattr(owner, name, None), name not in vars(owner)
        setattr(owner, name, self._value)

    def __exit__(self, *_: object) -> None:
        if self._inherited and self._name in vars(self._owner):
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._before)
