"""Lets a model that was dropped leave the card."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch


def make_room_for(model: torch.nn.Module) -> None:
    """Python times its collector by the host's objects alone, however full the card is."""
    from habana_frameworks.torch import hpu

    held = hpu.memory_allocated() if any(weight.is_cpu for weight in model.parameters()) else 0
    while held:  # It can't see through autograd's nodes, so one pass may only uncover more.
        gc.collect()
        held = left if (left := hpu.memory_allocated()) < held else 0


def parameter_wrapper() -> Any:
    """The class that lazy mode's weight sharing gives to each parameter, if the SDK has it."""
    sharing = sys.modules.get("habana_frameworks.torch.core.weight_sharing")
    return getattr(sharing, "HabanaParameterWrapper", None)


def let_parameters_go() -> None:
    """Lazy mode's weight sharing holds each parameter for good. Turning it off would break ties."""
    wrapper = parameter_wrapper()
    # Held past the assignment: a parameter that died within it would look up the freed dict.
    if type(held := getattr(wrapper, "db", None)) is dict:
        registry = _Registry()
        registry.update(held.copy())
        wrapper.db = registry


class _Registry(MutableMapping[int, Any]):
    """A parameter's id -> itself, held weakly, or the parameter that a move put in its place."""

    def __init__(self) -> None:
        self._entries: dict[int, Callable[[], Any]] = {}

    def __getitem__(self, key: int) -> Any:
        if (weight := self._entries[key]()) is None:
            raise KeyError(key)
        return weight

    def __setitem__(self, key: int, weight: Any) -> None:
        self._entries[key] = weakref.ref(weight) if key == id(weight) else lambda: weight

    def __delitem__(self, key: int) -> None:
        del self._entries[key]

    def items(self) -> Any:
        """A copy, since the collector may end a parameter while the SDK walks over them."""
        found = ((key, entry()) for key, entry in self._entries.copy().items())
        return [(key, weight) for key, weight in found if weight is not None]

    def __iter__(self) -> Iterator[int]:
        return (key for key, _ in self.items())

    def __len__(self) -> int:
        return len(self.items())
