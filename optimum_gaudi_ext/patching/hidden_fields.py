"""Keeps our fields on a program's arguments out of that program's sight.

It may have a field of the same name, with another meaning, or test for one to learn the release.
"""

import sys
from dataclasses import fields
from typing import Any

from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.patching.adoption import stock_class
from optimum_gaudi_ext.training.arguments import GaudiArgumentsMixin, GaudiTrainingArguments

STORE = "_gaudi_fields"
NAMES = {one.name for one in fields(GaudiArgumentsMixin)} - {
    one.name for one in fields(TrainingArguments)
}


class _Field:
    """Both sides use one object and the same names, so only the caller tells which is meant."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, arguments: Any, owner: type) -> Any:
        if not _is_our_code():
            return getattr(_as_stock(arguments) if arguments else stock_class(owner), self._name)
        default = getattr(GaudiTrainingArguments, self._name)
        return vars(arguments).get(STORE, {}).get(self._name, default) if arguments else default

    def __set__(self, arguments: Any, value: Any) -> None:
        if _is_our_code():  # Into a new dict, as a shallow copy shares the old one.
            vars(arguments)[STORE] = vars(arguments).get(STORE, {}) | {self._name: value}
        else:
            setattr(_as_stock(arguments), self._name, value)

    def __delete__(self, arguments: Any) -> None:
        delattr(_as_stock(arguments), self._name)


def _is_our_code() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("optimum_gaudi_ext.")


def _as_stock(arguments: Any) -> Any:
    view: Any = object.__new__(stock_class(type(arguments)))
    view.__dict__ = vars(arguments)
    return view


HiddenFields: Any = type("HiddenFields", (), {name: _Field(name) for name in NAMES})
