"""Loads the SDK as planned."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder

from optimum_gaudi_ext.planning.inputs import OpLists, SdkMode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.mode import LAZY_MODE_VARIABLE, LOAD_ORDER_FIXES, VARIABLE_VALUES
from optimum_gaudi_ext.runtime import autocast_lists, environment, recipe_cache

_SDK = "habana_frameworks.torch"
_is_loading = False


def is_installed() -> bool:
    return is_loaded() or (_package_folders() is not None and incomplete_install() is None)


def incomplete_install() -> str | None:
    """The folder of a `habana_frameworks` that lacks the SDK, as an uninstall can leave it."""
    folders = None if is_loaded() else _package_folders()
    if folders is None:
        return None
    if (spec := PathFinder.find_spec("torch", folders)) and spec.origin:  # A bare folder has none.
        return None
    return folders[0] if folders else "sys.path"


def _package_folders() -> list[str] | None:
    # Asking importlib for anything below this package would import it.
    spec = importlib.util.find_spec("habana_frameworks")
    return None if spec is None else list(spec.submodule_search_locations or ())


def is_loaded() -> bool:
    """Accelerate imports even a bare folder of that name, which has no file."""
    return getattr(sys.modules.get(_SDK), "__file__", None) is not None


def loaded_mode() -> SdkMode | None:
    if not is_loaded():
        return None
    from habana_frameworks.torch.utils.internal import is_lazy

    return "lazy" if is_lazy() else "eager"


def card_count() -> int:
    """Takes no card."""
    from habana_frameworks.torch import hpu

    return hpu.device_count() if hpu.is_available() else 0


def load(mode: SdkMode, autocast_ops: OpLists, max_ops_per_graph: int | None = None) -> None:
    """Load the SDK in this mode, with these lists. Once it is loaded, those stay as they are."""
    with environment.restored_on_failure():
        if max_ops_per_graph:
            os.environ.setdefault("PT_HPU_MAX_COMPOUND_OP_SIZE", str(max_ops_per_graph))
        if is_loaded():
            _write_mode(mode)
            _mend_lazy_mode()
        else:
            with loading(mode, autocast_ops):
                importlib.import_module(_SDK)


@contextmanager
def loading(mode: SdkMode, autocast_ops: OpLists) -> Iterator[None]:
    """Wraps the SDK's import."""
    global _is_loading
    _write_mode(mode)
    if mode == "lazy":
        recipe_cache.turn_on()
    with autocast_lists.declared(autocast_ops):
        _is_loading = True
        try:
            yield
        except Exception as error:
            raise GaudiError(_load_failure(mode, error)) from error
        finally:
            _is_loading = False
    _mend_lazy_mode()


def is_loading() -> bool:
    return _is_loading


def _write_mode(mode: SdkMode) -> None:
    """Even when unset means the same: Transformers and Accelerate read unset as lazy."""
    environment.write({LAZY_MODE_VARIABLE: VARIABLE_VALUES[mode]})


def _mend_lazy_mode() -> None:
    if loaded_mode() == "lazy":
        from optimum_gaudi_ext.runtime import freeing, reading  # They import torch.

        freeing.let_parameters_go()
        reading.use_torchs_reader()


def _load_failure(mode: SdkMode, error: Exception) -> str:
    message = (
        f"The Gaudi SDK did not load in {mode} mode ({type(error).__name__}: {error})\n"
        "It needs the torch that it was built for: check that pip has not replaced the one in "
        "Intel's image."
    )
    if mode == "lazy":
        message += (
            " Lazy mode needs Intel's own build of torch. With any other, pass --use_lazy_mode "
            f"False or --torch_compile, and leave {LAZY_MODE_VARIABLE} unset."
        )
    return message


def require_working_backward() -> None:
    """Fail now if torch looked for an accelerator before the SDK was there.

    A test decides, since Intel's torch may differ and a false refusal would stop every user.
    """
    import torch

    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # Older releases raise where newer ones answer None.
        accelerator = None
    if accelerator is not None and accelerator.type == "hpu":
        return
    try:
        with torch.inference_mode(False), torch.enable_grad():
            probe = torch.ones(1, device="hpu", requires_grad=True)
            torch.autograd.backward((probe * probe).sum())
    except RuntimeError as error:
        raise GaudiError(
            f"A backward pass on the HPU fails in this process ({error}). Torch looked for an "
            "accelerator before the Gaudi SDK was loaded, as importing Transformers' classes makes "
            f"it do, and it keeps that answer. {LOAD_ORDER_FIXES} Or export PT_HPU_AUTOLOAD=1, "
            f"with {LAZY_MODE_VARIABLE}=1 for lazy mode."
        ) from error
