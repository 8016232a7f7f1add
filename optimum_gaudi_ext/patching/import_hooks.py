"""Runs our code around the import of another library's module, whenever that comes."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Around = Callable[[ModuleType], AbstractContextManager[object]]


def around_import(name: str, around: _Around) -> None:
    sys.meta_path.insert(0, _Hook(name, around))


def after_import(name: str, function: Callable[[ModuleType], None]) -> None:
    @contextmanager
    def around(module: ModuleType) -> Iterator[None]:
        yield
        function(module)

    if name in sys.modules:
        function(sys.modules[name])
    else:
        around_import(name, around)


class _Hook:
    """A finder of one module, which it leaves to the other finders."""

    def __init__(self, name: str, around: _Around) -> None:
        self._name, self._around, self._is_asking = name, around, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._is_asking or name in sys.modules:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._around)
        return spec  # type: ignore[no-any-return]


class _Loader:
    def __init__(self, loader: Any, around: _Around) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._around(module):
            self._loader.exec_module(module)
