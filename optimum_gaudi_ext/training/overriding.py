"""Where an override of ours stands among those of a user's subclasses.

A subclass may be listed in front of the mixin or behind it, and may call `super()` or not. So
beside its plain overrides, the mixin has two other kinds:

- an `@outermost` one runs around the subclass's, which can't bypass it;
- an `@innermost` one runs only where the Trainer's own code would, and so may rely on that code.
"""

import functools
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from transformers.trainer import Trainer

_Method = TypeVar("_Method", bound=Callable[..., Any])
_CALLS = "_gaudi_calls"  # On a trainer: the wrapped methods that have run, and if each runs now.
_outermost: dict[str, Callable[..., Any]] = {}
_wrappers: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # Whether it hides its class's own.


class Innermost(Trainer):
    """It is the last class before `Trainer`, in each class that has the mixin."""


def innermost(name: str) -> Callable[[_Method], _Method]:
    def register(method: _Method) -> _Method:
        method.__name__ = name  # A bound method is pickled by it.
        setattr(Innermost, name, method)
        return method

    return register


def outermost(name: str) -> Callable[[_Method], _Method]:
    """After `self`, the method gets the call that it stands around."""

    def register(method: _Method) -> _Method:
        _outermost[name] = method
        return method

    return register


def arrange(cls: type, noted: Collection[str]) -> None:
    """Put our overrides in their places in a new class. Calls of those in `noted` are noted too."""
    if not issubclass(cls, Trainer):  # A mixin of the user's own.
        return
    if cls.__mro__[cls.__mro__.index(Trainer) - 1] is not Innermost:
        bases = [base for base in cls.__bases__ if base is not Trainer]
        places = [index + 1 for index, base in enumerate(bases) if issubclass(base, Trainer)]
        bases.insert(places[-1] if places else cls.__bases__.index(Trainer), Innermost)
        cls.__bases__ = tuple(bases)
    for name in {*_outermost, *noted}:
        if hasattr(cls, name) and getattr(cls, name) not in _wrappers:
            setattr(cls, name, _wrapper(cls, name, vars(cls).get(name)))


def wrap_assigned(trainer: Any, noted: Collection[str]) -> None:
    """Scripts also assign methods later, to the class or to the trainer itself."""
    arrange(kind := type(trainer), noted)
    for name in {*_outermost, *noted} & vars(trainer).keys():
        if getattr(own := vars(trainer)[name], "__func__", _wrapper) not in _wrappers:
            vars(trainer)[name] = MethodType(_wrapper(kind, name, staticmethod(own)), trainer)


def _wrapper(cls: Any, name: str, own: Any) -> Callable[..., Any]:
    ours = _outermost.get(name)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, *positional: Any, **keywords: Any) -> Any:
        call = getattr(super(cls, self), name) if own is None else own.__get__(self, cls)
        calls = vars(self).setdefault(_CALLS, {})
        if calls.get(name):  # A subclass has called `super()`.
            return call(*positional, **keywords)
        calls[name] = True
        try:
            return (
                ours(self, call, *positional, **keywords) if ours else call(*positional, **keywords)
            )
        finally:
            calls[name] = False

    _wrappers[method] = own is not None
    return method


def called_names(trainer: Any) -> Collection[str]:
    return dict(vars(trainer).get(_CALLS, {}))


def overridden_names(
    trainer: Any, mixin: type, known: Collection[type]
) -> tuple[set[str], set[str]]:
    """What the other classes define: those in front of `mixin`, and those behind it."""
    known, classes = {*known, mixin, Innermost, Trainer, object}, type(trainer).__mro__
    middle = classes.index(mixin)
    in_front, behind = (
        {name for one in part if one not in known for name in defined_by(one)}
        for part in (classes[:middle], classes[middle:])
    )
    return in_front | vars(trainer).keys(), behind


def defined_by(cls: type) -> set[str]:
    """Its own names, without those that `arrange` has added."""
    return {
        name
        for name, value in vars(cls).items()
        if not isinstance(value, FunctionType) or _wrappers.get(value, True)
    }


class _View:
    __slots__ = ("state",)

    def __getattribute__(self, name: str) -> Any:
        owner, seen = _state_of(self)
        return seen[name] if name in seen else getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        owner, seen = _state_of(self)
        seen.pop(name, None)
        setattr(owner, name, value)


_state_of, _set_state = vars(_View)["state"].__get__, vars(_View)["state"].__set__


def viewed(owner: Any, /, **seen: Any) -> Any:
    """`owner`, with other values for one call of upstream code that has no argument for them.

    Writes reach `owner`, and so do the methods that the call calls. So a subclass's code never
    sees these values, and nothing that it assigns is undone.
    """
    if not seen:
        return owner
    view = _View()
    _set_state(view, (owner, seen))
    return view
