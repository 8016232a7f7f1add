"""A prepared model pickles as a stock one, which opens with neither the SDK nor this package.

A copy keeps our changes. A pickle leaves out our methods and hooks, the attributes whose names
start with `_gaudi_`, and what the SDK adds in lazy mode. Its config names the stock code again.
"""

import copy
import copyreg
import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from optimum_gaudi_ext.modeling.own_code import home_of

_OURS = tuple(f"optimum_gaudi_ext.{x}." for x in ("modeling", "integrations", "training.step"))
_NEEDED_ANYWHERE = "optimum_gaudi_ext.modeling.mixed_dtypes"
_SDKS_HOOKS = "habana_frameworks.torch.core.torch_overwrites"
_SDKS_MARKS = {"names_hook", "custom_name", "checked_parameters", "change_device_placement"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BY_HOOK = (*_HOOKS, *(f"{name}_with_kwargs" for name in _HOOKS), "_forward_hooks_always_called")

# An implementation of ours that a config may name -> the one of Transformers that it stands for.
stock_names: dict[str, str] = {}


def as_stock(parts: Iterable[Any]) -> None:
    """For the classes of these modules and configs. One that we never changed pickles as ever."""
    for kind in set(map(type, parts)) - copyreg.dispatch_table.keys():
        copyreg.pickle(kind, _reduce)


def as_plain_parameters(kind: type) -> None:
    """For the class that lazy mode gives to parameters. It marks the others too."""
    for each in (kind, torch.nn.Parameter):
        copyreg.pickle(each, _reduce_parameter)


def _reduce(part: Any) -> Any:
    reduced = part.__reduce_ex__(2)
    if isinstance(reduced, str) or len(reduced) < 3:
        return reduced
    make, given, state, *items = reduced
    if isinstance(state, tuple):  # A function that `kernels` has marked: its state and `forward`.
        return make, given, tuple(None if _is_ours(x) else _either(x) for x in state), *items
    return make, given, _either(state), *items


def _reduce_parameter(weight: Any) -> Any:
    plain = torch.nn.Parameter(weight.data, weight.requires_grad)
    vars(plain).update(_stock_state(vars(weight)))
    return plain.__reduce_ex__(2)


def _either(state: Any) -> Any:
    return _State(state) if type(state) is dict else state


class _State(dict[str, Any]):
    """`copy` and `pickle` ask an object for its state in the same way, and part only here."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce_ex__(self, _: Any) -> Any:
        return operator.getitem, ([_stock_state(self)], 0)


def _stock_state(state: dict[str, Any]) -> dict[str, Any]:
    hooks = {key: hook for name in _HOOKS for key, hook in state.get(name, {}).items()}
    left_out = {
        key for key, hook in hooks.items() if _is_ours(hook) or home_of(hook) == _SDKS_HOOKS
    }
    stock = {}
    for name, value in state.items():
        while isinstance(value, functools.partial) and _is_ours(value) and value.args:
            value = value.args[0]  # The function that ours wraps.
        if name in _BY_HOOK:
            value = type(value)((key, one) for key, one in value.items() if key not in left_out)
        elif name.endswith("_implementation_internal") and isinstance(value, str):
            value = stock_names.get(value, value)
        if not (_is_ours(value) or name.startswith("_gaudi_") or name in _SDKS_MARKS):
            stock[name] = value
    return stock


def _is_ours(value: Any) -> bool:
    return (
        callable(value) and home_of(value).startswith(_OURS) and home_of(value) != _NEEDED_ANYWHERE
    )
