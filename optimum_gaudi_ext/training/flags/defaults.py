"""Tells the values that we filled into the arguments from those that the user gave.

`dataclasses.replace` feeds every field back in as if the user had typed it. Without this record,
a copy would take our `optim` for the user's choice and lose the fused optimizer.
"""

from typing import Any

from optimum_gaudi_ext.planning.secrets import is_secret_name


class Defaults:
    """Takes back what an earlier construction filled, and records what this one fills."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._given: dict[str, Any] = {}
        # The fields that we filled then, and that the user has changed in this copy.
        self.changed: set[str] = set()
        for name, (given, _) in (arguments.gaudi_filled_fields or {}).items():
            if _is_as_filled(arguments, name):
                setattr(arguments, name, given)
            else:
                self.changed.add(name)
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
            if all(map(_is_plain, pair)) and not is_secret_name(name)
        }


def given_value(arguments: Any, name: str) -> Any:
    """The field as the user gave it: what was there before we filled it, unless changed since."""
    if _is_as_filled(arguments, name):
        return arguments.gaudi_filled_fields[name][0]
    return getattr(arguments, name)


def _is_as_filled(arguments: Any, name: str) -> bool:
    if name not in (arguments.gaudi_filled_fields or {}):
        return False
    value, filled = getattr(arguments, name, None), arguments.gaudi_filled_fields[name][1]
    # By type too: we leave `optim` an enum member, so the same name as a string is a choice.
    return type(value) is type(filled) and value == filled


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(item) is str for item in value)
    return value is None or isinstance(value, str | int | float)
