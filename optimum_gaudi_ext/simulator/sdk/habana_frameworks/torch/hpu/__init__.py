"""`torch.hpu`. Like the SDK's, it has no `empty_cache`."""

import os
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.utils.checkpoint import DefaultDeviceType

from habana_frameworks.torch import _device
from habana_frameworks.torch.hpu._index import DeviceLike, index_of, require_own_card
from habana_frameworks.torch.hpu._switches import *  # noqa: F403
from habana_frameworks.torch.hpu.graphs import *  # noqa: F403
from habana_frameworks.torch.hpu.memory import *  # noqa: F403
from habana_frameworks.torch.hpu.random import *  # noqa: F403

_initialized = False  # Checkpointing restores the card's generator only if this is true.


class Stream(torch.Stream):
    """Every stream is the device's one, and always complete."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> "Stream":
        return super().__new__(cls, "hpu")

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        pass


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False) -> "Event":
        return super().__new__(cls, "hpu")

    def __init__(self, enable_timing: bool = False) -> None:
        pass


def current_stream(device: DeviceLike = None) -> Stream:
    return Stream()


def stream(stream: Stream | None) -> AbstractContextManager[None]:
    return nullcontext()


def is_initialized() -> bool:
    return is_available()


class device(AbstractContextManager[None]):
    def __init__(self, device: DeviceLike) -> None:
        require_own_card(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def _lazy_init() -> None:
    """Torch calls this before it makes the first hpu tensor. It takes the card."""
    global _initialized
    module = int(os.environ.get("HLS_MODULE_ID", 0))
    if module >= _device.CARDS:
        raise RuntimeError(f"Can't acquire card {module}: the simulated host has {_device.CARDS}.")
    _initialized = True
    DefaultDeviceType.set_device_type("hpu")


def is_available() -> bool:
    return _device.CARDS > 0


def is_bf16_supported() -> bool:
    return is_available()


def device_count() -> int:
    return _device.CARDS


def current_device() -> int:
    _lazy_init()
    return 0


def get_device_name(device: DeviceLike = None) -> str:
    if not is_available():
        warnings.warn("The simulated host has no card.", stacklevel=2)
        return ""
    _lazy_init()
    return _device.GENERATION


def set_device(device: DeviceLike) -> None:
    """Choose the module that this process will take, unless one is already chosen."""
    index, visible = index_of(device), os.environ.get("HABANA_VISIBLE_MODULES")
    if "HLS_MODULE_ID" in os.environ:
        return
    if visible is None and _device.CARDS < 8:
        if index != 0:
            raise AssertionError("Without HABANA_VISIBLE_MODULES only index 0 can be chosen.")
        return
    os.environ["HLS_MODULE_ID"] = str(index if visible is None else int(visible.split(",")[index]))


def synchronize() -> None:
    _device.native.record_host_read()
