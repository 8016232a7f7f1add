"""Gives an object, as it is being built, the class that it would have had with our import."""

import functools
from typing import Any


def adopt(instance: Any, ours: type, *in_front: type) -> None:
    """Its own class stays in front of ours, and keeps its name."""
    theirs: Any = type(instance)
    instance.__class__ = _joined(theirs, ours, in_front)


def is_adopted(instance: Any) -> bool:
    return stock_class(type(instance)) is not type(instance)


def stock_class(joined: type) -> Any:
    """The one that its objects had before."""
    return vars(joined).get("_gaudi_stock_class", joined)


@functools.cache
def _joined(theirs: Any, ours: type, in_front: tuple[type, ...]) -> type:
    @functools.wraps(theirs.__init__)
    def build(self: Any, *positional: Any, **keywords: Any) -> None:
        """`type(x)(...)` and `dataclasses.replace` take the same way as the first object."""
        self.__class__ = theirs
        theirs.__init__(self, *positional, **keywords)

    def reduce(self: Any, protocol: Any) -> Any:
        """Another process can't find this class by its name."""
        return _blank, (theirs, ours, in_front), object.__reduce_ex__(self, 2)[2]

    def set_up(joined: type) -> None:
        """In place of the program's own `__init_subclass__`, which may register each class."""
        if hook := getattr(ours.__init_subclass__, "__func__", None):
            hook(joined)

    members = {
        **{name: getattr(theirs, name) for name in ("__module__", "__qualname__", "__doc__")},
        "_gaudi_stock_class": theirs,
        "__init__": build,
    }
    if not any("__reduce_ex__" in vars(base) for base in in_front):
        members["__reduce_ex__"] = reduce
    if fields := getattr(theirs, "__dataclass_fields__", None):
        members["__dataclass_fields__"] = fields
    in_front_of_all = type("Joined", (), {"__init_subclass__": set_up})
    bases = (*in_front, ours) if issubclass(ours, theirs) else (*in_front, theirs, ours)
    return type(theirs)(theirs.__name__, (in_front_of_all, *bases), members)  # type: ignore[no-any-return]


def _blank(theirs: type, ours: type, in_front: tuple[type, ...]) -> Any:
    return object.__new__(_joined(theirs, ours, in_front))
