"""The torch functions that the SDK replaces at load, with the traps that this brings."""

import functools
import os
import pickle
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import _weights_only_unpickler

from habana_frameworks.torch import _device
from habana_frameworks.torch.core import torch_overwrites, weight_sharing

_manual_seed, _seed, _save, _load = torch.manual_seed, torch.seed, torch.save, torch.load
_can_take_the_place = torch._has_compatible_shallow_copy_type
_init_process_group, _new_group = dist.init_process_group, dist.new_group


def install() -> None:
    vars(torch).update(manual_seed=manual_seed, seed=seed)
    vars(dist).update(init_process_group=init_process_group, new_group=new_group)
    if _device.LAZY:
        vars(torch).update(save=save, load=load, _has_compatible_shallow_copy_type=_moves_in_place)
        for name in ("_load", "_legacy_load"):
            setattr(torch.serialization, name, _with_own_reader(getattr(torch.serialization, name)))
        torch_overwrites.name_every_child()
        if os.environ.get("PT_HPU_WEIGHT_SHARING") != "0":
            weight_sharing.enable_weight_sharing()


def manual_seed(seed: int) -> torch.Generator:
    _device.generator.manual_seed(int(seed))
    return _manual_seed(seed)


def seed() -> int:
    _device.generator.manual_seed(drawn := _seed())
    return drawn


# These two lack torch's newer keywords, such as `device_id` and `group_desc`.
def init_process_group(
    backend: str,
    init_method: str | None = None,
    timeout: timedelta = timedelta(minutes=30),
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
) -> None:
    _init_process_group(
        backend, init_method, timeout, world_size, rank, store, group_name, pg_options
    )


def new_group(
    ranks: list[int] | None = None,
    timeout: timedelta = timedelta(minutes=30),
    backend: str | None = None,
    pg_options: Any = None,
) -> Any:
    return _new_group(ranks, timeout, backend, pg_options)


def _moves_in_place(input: torch.Tensor, from_: torch.Tensor) -> bool:
    """A lazy move makes new parameters, and only weight sharing ties them again."""
    stays = (input.device.type == "hpu") == (from_.device.type == "hpu")
    return stays and _can_take_the_place(input, from_)


def save(
    obj: object, f: Any, pickle_module: Any = pickle, pickle_protocol: int = 4, **options: Any
) -> None:
    """Defaults to protocol 4, which stock torch can't read with `weights_only`."""
    _save(_moved(obj, "cpu"), f, pickle_module, pickle_protocol, **options)


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool = False,
    **options: Any,
) -> Any:
    """Leaves tensors on the CPU unless a device is named."""
    loaded = _load(f, "cpu", pickle_module, weights_only=weights_only, **options)
    if isinstance(map_location, str | torch.device) and torch.device(map_location).type != "cpu":
        return _moved(loaded, map_location)
    return loaded


def _with_own_reader(read: Callable[..., Any]) -> Callable[..., Any]:
    own = types.SimpleNamespace(
        __name__=__name__,
        Unpickler=_FixedListUnpickler,
        load=lambda file, **settings: _FixedListUnpickler(file, **settings).load(),
    )

    @functools.wraps(read)
    def wrapped(file: Any, map_location: Any, pickle_module: Any, **options: Any) -> Any:
        is_torchs = pickle_module.__name__ == _weights_only_unpickler.__name__
        return read(file, map_location, own if is_torchs else pickle_module, **options)

    return wrapped


class _FixedListUnpickler(pickle.Unpickler):
    """It reads protocol 4, knows little but tensors, and ignores `safe_globals`."""

    def find_class(self, module: str, name: str) -> Any:
        path, torchs = f"{module}.{name}", _weights_only_unpickler._get_allowed_globals()
        if path == "collections.OrderedDict" or (path.startswith("torch.") and path in torchs):
            return torchs[path]
        raise RuntimeError(f"Unsupported class {path}")


def _moved(value: Any, device: str | torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(_moved(item, device) for item in value)
    return value
