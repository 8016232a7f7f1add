"""The host's random generators: the three global ones, and those of a dataset or a collator."""

import base64
import contextlib
import random
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

# A generator's name -> its kind and its state. The global ones are named after their library.
States = dict[str, tuple[str, Any]]

_KINDS: dict[str, Any] = {
    "python": random.Random,
    "numpy": np.random.RandomState,
    "numpy_generator": np.random.Generator,
    "torch": torch.Generator,
}
_CLASSES = tuple(_KINDS.values())
_GLOBAL = {"python": random, "numpy": np.random, "torch": torch.default_generator}
_DEPTH = 2


class Generators:
    def __init__(self, **owners: Any) -> None:
        """An owner's generators are its attributes, or those of what it holds."""
        self._owners = dict(owners)
        for name, owner in owners.items():
            self._owners.update(_holders(name, owner, _DEPTH))

    def read(self) -> States:
        states = {kind: (kind, _get(kind, generator)) for kind, generator in _GLOBAL.items()}
        for path, owner in self._owners.items():
            for name, value in _attributes(owner).items():
                if kind := _kind_of(value):
                    states[f"{path}.{name}"] = (kind, _get(kind, value))
        return states

    def write(self, states: States) -> None:
        for name, (kind, state) in states.items():
            path, _, attribute = name.rpartition(".")
            if not path:
                _set(kind, _GLOBAL[kind], state)
            elif attributes := _attributes(self._owners.get(path)):
                # A seeded collator makes its generator at its first batch, and notes that it has.
                if attributes.get(attribute) is None and hasattr(self._owners[path], "create_rng"):
                    self._owners[path].create_rng()
                if _kind_of(attributes.get(attribute)) != kind:
                    attributes[attribute] = _new(kind, state)
                _set(kind, attributes[attribute], state)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        states = self.read()
        try:
            yield
        finally:
            self.write(states)


class Stream:
    """Stands in for the global generators within `drawn_from`. It forks off them when made."""

    def __init__(self) -> None:
        self._globals = Generators()
        with self._globals.kept():
            seed = int(torch.randint(2**32, (), device="cpu"))
            random.seed(random.getrandbits(64))
            np.random.seed(np.random.randint(2**32))
            torch.default_generator.manual_seed(seed)
            self._states = self._globals.read()

    @contextlib.contextmanager
    def drawn_from(self) -> Iterator[None]:
        with self._globals.kept():
            self._globals.write(self._states)
            yield
            self._states = self._globals.read()


def sampler_of(loader: Any) -> Any:
    """The one that orders the rows, below all that batch and shard them."""
    while (inner := getattr(loader, "batch_sampler", None)) is not None:
        loader = inner
    return getattr(loader, "sampler", loader)


def to_plain(value: Any) -> Any:
    """States as JSON holds them, and as `==` can compare them. `write` takes either form."""
    if isinstance(value, torch.Tensor):
        return base64.b64encode(value.numpy().tobytes()).decode()
    if isinstance(value, Mapping):
        return {key: to_plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def to_tensor(state: torch.Tensor | str) -> torch.Tensor:
    if isinstance(state, torch.Tensor):
        return state
    return torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8)


def _attributes(owner: Any) -> dict[str, Any]:
    plain = not isinstance(owner, type | ModuleType | torch.nn.Module)
    return getattr(owner, "__dict__", {}) if plain else {}


def _holders(path: str, owner: Any, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in _attributes(owner).items():
        inner = _attributes(value)
        if "generator" in inner or any(map(_kind_of, inner.values())):
            yield f"{path}.{name}", value
        if depth > 1:
            yield from _holders(f"{path}.{name}", value, depth - 1)


def _kind_of(value: Any) -> str | None:
    if not isinstance(value, _CLASSES) or isinstance(value, random.SystemRandom):
        return None
    return next(kind for kind, made_by in _KINDS.items() if isinstance(value, made_by))


def _get(kind: str, generator: Any) -> Any:
    if kind == "numpy":
        return generator.get_state(legacy=False)
    if kind == "numpy_generator":
        return generator.bit_generator.state
    return generator.getstate() if kind == "python" else generator.get_state()


def _set(kind: str, generator: Any, state: Any) -> None:
    if kind == "python":
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif kind == "numpy_generator":
        generator.bit_generator.state = state
    else:
        generator.set_state(to_tensor(state) if kind == "torch" else state)


def _new(kind: str, state: Any) -> Any:
    if kind.startswith("numpy"):
        return _KINDS[kind](getattr(np.random, state["bit_generator"])())
    return _KINDS[kind]()
