"""Lazy mode keeps ties across a move, by a class that it gives each parameter and a registry.

The registry holds a parameter for good. One that a move has replaced forwards to the new one,
or if it was tied, to a copy that the tying has dropped.
"""

from typing import Any, ClassVar

from torch.nn import Module, Parameter
from torch.utils import _pytree

_move, _read, _new_parameter = Module.to, Module.__getattr__, Parameter.__new__


class HabanaParameterWrapper(Parameter):
    db: ClassVar[dict[int, Any]] = {}  # A parameter's id -> itself, or what has replaced it.

    def __del__(self) -> None:
        type(self).db.pop(id(self), None)


class _Replaced(HabanaParameterWrapper):
    """Apart, so that all other parameters keep torch's speed."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__torch_function__":
            return _Replaced.__torch_function__
        return getattr(_current(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_current(self), name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _pytree.tree_map(_current, (args, kwargs or {}))
        return func(*args, **kwargs)


class DevicePlacementChanger:
    """Each parameter has one, so only the collector frees it, and its pickle needs the SDK."""

    def __init__(self, module: Module) -> None:
        self.module = module


def _current(value: Any) -> Any:
    while type(value) is _Replaced:
        value = HabanaParameterWrapper.db[id(value)]
    return value


def enable_weight_sharing() -> None:
    for name, method in {"to": _move_and_tie, "__getattr__": _read_and_register}.items():
        setattr(Module, name, method)
    Parameter.__new__ = _new  # type: ignore[method-assign]


def _register(weight: Any) -> None:
    weight.__class__ = HabanaParameterWrapper
    HabanaParameterWrapper.db[id(weight)] = weight


def _new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    data = data.data if issubclass(type(data), HabanaParameterWrapper) else data
    return _new_parameter(cls, data, requires_grad)


def _read_and_register(module: Module, name: str) -> Any:
    """Only at the first reading of each name."""
    value = _read(module, name)
    if name not in (checked := vars(module).setdefault("checked_parameters", set())):
        checked.add(name)
        if type(value) is Parameter:
            _register(value)
    return value


def _move_and_tie(model: Module, *arguments: Any, **keywords: Any) -> Module:
    places = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if type(weight) in (Parameter, HabanaParameterWrapper)
    ]
    for *_, weight in places:
        _register(weight)
    _move(model, *arguments, **keywords)
    moved: dict[int, Any] = {}
    for module, name, old in places:
        made: Any = module._parameters[name]
        new = module._parameters[name] = moved.setdefault(id(old), made)
        vars(new)["change_device_placement"] = DevicePlacementChanger(module)
        if made is not old:
            HabanaParameterWrapper.db[id(old)] = made
            object.__setattr__(old, "__class__", _Replaced)
    return model
