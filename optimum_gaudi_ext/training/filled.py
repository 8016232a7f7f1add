"""Tells the values that we filled into the arguments from those that the user gave.

`dataclasses.replace` feeds every field back in as if the user had typed it. Without this record,
a copy would take our `optim` for the user's choice and lose the fused optimizer.
"""

from typing import Any

_SCALARS = (str, int, float, type(None))


class Filler:
    """Takes back what an earlier construction filled, and records what this one fills."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._given: dict[str, Any] = {}
        for name in arguments.gaudi_filled_fields or {}:
            setattr(arguments, name, given_value(arguments, name))
        arguments.gaudi_filled_fields = None

    def fill(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._given.setdefault(name, getattr(self._arguments, name))
            setattr(self._arguments, name, value)

    def record(self) -> None:
        """Call this once the parent class has normalised the values."""
        pairs = {name: [old, getattr(self._arguments, name)] for name, old in self._given.items()}
        self._arguments.gaudi_filled_fields = {
            name: pair
            for name, pair in pairs.items()
            # The record is printed and logged, so it holds no secret.
            if all(isinstance(value, _SCALARS) for value in pair) and not name.endswith("_token")
        }


def given_value(arguments: Any, name: str) -> Any:
    """The field as the user gave it: what was there before we filled it, unless changed since."""
    value = getattr(arguments, name, None)
    given, filled = (arguments.gaudi_filled_fields or {}).get(name, (value, value))
    # By type too: we leave `optim` an enum member, so the same name as a string is a choice.
    return given if type(value) is type(filled) and value == filled else value
