"""Loads the SDK when a program first needs it, and in the mode that its flags ask for.

`import torch` would load it at once, before arguments that are made in code could choose the mode.
"""

import argparse
import functools
import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from optimum_gaudi_ext.patching import flags
from optimum_gaudi_ext.patching.import_hooks import around_import
from optimum_gaudi_ext.planning.inputs import Options, SdkMode
from optimum_gaudi_ext.planning.plan import make_plan, named_config
from optimum_gaudi_ext.runtime import environment, sdk
from optimum_gaudi_ext.runtime.host import read_host

_SDK = "habana_frameworks.torch"
# They look for an accelerator as they are imported, which is no need for one.
_LIBRARIES = (
    *("torch", "transformers", "accelerate", "peft", "trl", "datasets", "sentence_transformers"),
    "optimum_gaudi_ext",
)
_WRITTEN_VARIABLE = "GAUDI_WRITTEN_BY_PARENT"
_asked: dict[str, Any] = {}  # By arguments that are being built.


@functools.cache
def install() -> None:
    _take_back_the_parents_variables()
    if not sdk.is_installed() or sdk.is_loaded():
        return
    around_import(_SDK, _loading)
    sys.meta_path.insert(0, _DeviceModule())
    if "torch" in sys.modules:
        _patch_torch(sys.modules["torch"])
    else:
        around_import("torch", _importing_torch)


def has_a_card(**asked: Any) -> bool:
    """Whether the host has a Gaudi that may be used. `asked` are fields of `Options`."""
    if not sdk.is_installed() or environment.is_true("ACCELERATE_USE_CPU"):
        return False
    _asked.update(asked)
    try:
        importlib.import_module(_SDK)
    finally:
        _asked.clear()
    return sdk.card_count() > 0


@contextmanager
def kept_from_children() -> Iterator[None]:
    """What the SDK writes for this process, such as its card, would be wrong for its children."""
    before = dict(os.environ)
    yield
    written = json.loads(os.environ.get(_WRITTEN_VARIABLE, "{}"))
    for name, value in os.environ.items():
        if before.get(name) != value and name != _WRITTEN_VARIABLE:
            written[name] = [written.get(name, [before.get(name)])[0], value]
    environment.write({_WRITTEN_VARIABLE: json.dumps(written)})


def _take_back_the_parents_variables() -> None:
    written = json.loads(os.environ.get(_WRITTEN_VARIABLE, "{}"))
    if "RANK" in os.environ:  # A launcher may have chosen the same meeting point as the SDK.
        written = {name: pair for name, pair in written.items() if not name.startswith("MASTER_")}
    kept = {name: old for name, (old, new) in written.items() if os.environ.get(name) == new}
    environment.write({**kept, _WRITTEN_VARIABLE: None})


def mode_in_words(words: list[str]) -> SdkMode | None:
    """The SDK mode that a program's own command line plainly asks for."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("use_lazy_mode", "torch_compile", "torch_compile_backend", "torch_compile_mode"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", nargs="?", const="true")
    given = {
        name: value.lower() not in ("false", "f", "no", "n", "0")
        for name, value in vars(parser.parse_known_args(words)[0]).items()
        if value is not None
    }
    lazy = given.pop("use_lazy_mode", None)
    if lazy is False or any(given.values()):
        return "eager"
    return "lazy" if lazy else None


@contextmanager
def _loading(_: ModuleType) -> Iterator[None]:
    if sdk.is_loading():  # For our own arguments.
        yield
        return
    mode, given = mode_in_words(sys.argv[1:]), _asked | flags.given()
    lazy = given.get("use_lazy_mode")
    options = Options(
        use_lazy_mode=mode and mode == "lazy" if lazy is None else lazy,
        torch_compile=bool(given.get("torch_compile")),
        mixed_precision=given.get("mixed_precision", "bf16"),  # Only that has autocast lists.
        gaudi_config_name=given.get("gaudi_config_name"),
    )
    host = read_host(asks_the_sdk=False)
    plan = make_plan(options, named_config(options, host)[0], host)
    with kept_from_children(), sdk.loading(plan.sdk_mode or "eager", plan.autocast_ops):
        yield
    if torch := sys.modules.get("torch"):  # The program may have set its seed by now.
        torch.hpu.manual_seed_all(torch.initial_seed())


@contextmanager
def _importing_torch(torch: ModuleType) -> Iterator[None]:
    with environment.restored("PT_HPU_AUTOLOAD"):
        if os.environ.get("PT_HPU_AUTOLOAD") != "1":
            environment.write({"PT_HPU_AUTOLOAD": "0"})
        yield
    _patch_torch(torch)


def _load_if_needed() -> bool:
    """Returns whether the SDK is there now. Asked too early, torch would say "no HPU" for good."""
    if _SDK not in sys.modules and not any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
        for frame, _ in traceback.walk_stack(sys._getframe())
    ):
        importlib.import_module(_SDK)
    return "torch.hpu" in sys.modules


def _patch_torch(torch: Any) -> None:
    accelerator, attribute = torch.accelerator.current_accelerator, torch.__getattr__

    def current_accelerator(*positional: Any, **keywords: Any) -> Any:
        if not _load_if_needed():
            return None
        torch.accelerator.current_accelerator, torch.__getattr__ = accelerator, attribute
        return accelerator(*positional, **keywords)

    def module_attribute(name: str) -> Any:
        return sys.modules["torch.hpu"] if name == "hpu" and _load_if_needed() else attribute(name)

    torch.accelerator.current_accelerator, torch.__getattr__ = current_accelerator, module_attribute


class _DeviceModule(Loader):
    """Torch imports `torch.hpu`, which the SDK registers, before it makes a tensor there."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "torch.hpu" else None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        if not _load_if_needed():
            raise ModuleNotFoundError("No module named 'torch.hpu'", name=module.__name__)
