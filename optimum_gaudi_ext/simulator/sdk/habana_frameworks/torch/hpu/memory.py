from habana_frameworks.torch import _device
from habana_frameworks.torch.hpu._index import DeviceLike

__all__ = [
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
]

_GAUDI2_BYTES = 96 * 2**30


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    names = ("InUse", "MaxInUse", "NumAllocs", "NumFrees")
    return {"Limit": _GAUDI2_BYTES, **dict(zip(names, _device.native.memory(), strict=True))}


def memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats()["InUse"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats()["MaxInUse"]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    _device.native.reset_peak_memory()


def memory_reserved(device: DeviceLike = None) -> int:
    return _GAUDI2_BYTES


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _GAUDI2_BYTES


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return _GAUDI2_BYTES - memory_allocated(), _GAUDI2_BYTES
