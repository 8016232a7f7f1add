"""The host's random generators: the three global ones, and those of a dataset or a collator."""

import base64
import contextlib
import functools
import inspect
import random
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from optimum_gaudi_ext.checkpoints.numpy_state import NumpyState
from optimum_gaudi_ext.checkpoints.record import States

_KINDS: dict[str, Any] = {
    "python": random.Random,
    "numpy": np.random.RandomState,
    "numpy_generator": np.random.Generator,
    "torch": torch.Generator,
}
_CLASSES = tuple(_KINDS.values())
# In `States`, these are named after their library.
_GLOBAL = {"python": random, "numpy": np.random, "torch": torch.default_generator}
_SCALARS: tuple[type, ...] = (str, bytes, int, float, type(None), *_CLASSES)
_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 6, 100, 5000


class Generators:
    def __init__(self, **owners: Any) -> None:
        """An owner's generators are those that can be reached from it in a few steps."""
        # One of these may make its generator later.
        plain = (name for name, owner in owners.items() if not isinstance(owner, FunctionType))
        self._owners = {name: owners[name] for name in plain if hasattr(owners[name], "__dict__")}
        self._owners.update(_holders(owners))
        self._numpy = NumpyState()

    def read(self) -> States:
        states: States = {
            "python": ("python", random.getstate()),
            "numpy": ("numpy", self._numpy.read()),
            "torch": ("torch", torch.default_generator.get_state()),
        }
        for path, owner in self._owners.items():
            for name, value in _attributes(owner).items():
                if kind := _kind_of(value):
                    states[f"{path}.{name}"] = (kind, _get(kind, value))
        return states

    def write(self, states: States) -> None:
        self._numpy.forget()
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
            self._states = self._first = self._globals.read()

    @property
    def used_rng(self) -> bool:
        return bool(to_plain(self._states) != to_plain(self._first))

    @contextlib.contextmanager
    def drawn_from(self) -> Iterator[None]:
        with self._globals.kept():
            self._globals.write(self._states)
            yield
            self._states = self._globals.read()


def sampler_of(loader: Any) -> Any:
    """The one that orders the records, below all that batch and shard them."""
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
    """What it holds. A long list or dict is data, and a model has the global generators."""
    if isinstance(owner, type | ModuleType | torch.nn.Module | torch.Tensor):
        return {}
    if type(owner) in (list, tuple, dict):
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return {str(k).replace(".", "_"): v for k, v in items} if len(owner) <= _MOST_ITEMS else {}
    if isinstance(owner, MethodType):
        return {"self": owner.__self__}
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, FunctionType):
        with contextlib.suppress(ValueError):  # A variable of its closure is not set yet.
            named = inspect.getclosurevars(owner)
            return {**named.globals, **named.nonlocals}
    attributes = getattr(owner, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _holders(owners: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    seen = {id(owner): owner for owner in owners.values()}
    for _ in range(_DEPTH):
        level, owners = owners, {}
        for path, owner in level.items():
            inner = _attributes(owner)
            if "generator" in inner or any(map(_kind_of, inner.values())):
                yield path, owner
            for name, value in inner.items():
                if id(value) not in seen and not isinstance(value, _SCALARS):
                    seen[id(value)] = owners[f"{path}.{name}"] = value
            if len(seen) > _MOST_OBJECTS:
                return


def _kind_of(value: Any) -> str | None:
    return _kind_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)  # Each batch asks, and torch's class is slow to answer.
def _kind_of_class(given: type) -> str | None:
    kinds = (kind for kind, made_by in _KINDS.items() if issubclass(given, made_by))
    return None if issubclass(given, random.SystemRandom) else next(kinds, None)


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
