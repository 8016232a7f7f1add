"""The torch functions that the SDK replaces at load, with the traps that this brings."""

import os
import pickle
import types
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import _weights_only_unpickler

from habana_frameworks.torch import _device

_manual_seed, _seed, _save, _load = torch.manual_seed, torch.seed, torch.save, torch.load
_move = torch.nn.Module.to
_init_process_group, _new_group = dist.init_process_group, dist.new_group


def install() -> None:
    vars(torch).update(manual_seed=manual_seed, seed=seed)
    vars(dist).update(init_process_group=init_process_group, new_group=new_group)
    if _device.LAZY:
        vars(torch).update(save=save, load=load)
        if os.environ.get("PT_HPU_WEIGHT_SHARING") == "0":
            torch.nn.Module.to = move_and_untie  # type: ignore[method-assign,assignment]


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


def move_and_untie(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> torch.nn.Module:
    """A lazy move makes new parameters, and only the weight-sharing hook ties them again."""
    were_on_host = [
        (owner, name, weight)
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.device.type == "cpu"
    ]
    _move(module, *arguments, **keywords)
    for owner, name, weight in were_on_host:
        if weight.device.type == "hpu":
            setattr(owner, name, torch.nn.Parameter(weight.data.clone(), weight.requires_grad))
    return module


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
    """Reads protocol 4 too, and leaves tensors on the CPU unless a device is named."""
    if weights_only:
        pickle_module = types.SimpleNamespace(
            __name__="pickle",
            Unpickler=_WeightsOnlyUnpickler,
            load=lambda file, **settings: _WeightsOnlyUnpickler(file, **settings).load(),
        )
    loaded = _load(f, "cpu", pickle_module, weights_only=False, **options)
    if isinstance(map_location, str | torch.device) and torch.device(map_location).type != "cpu":
        return _moved(loaded, map_location)
    return loaded


class _WeightsOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            **_weights_only_unpickler._get_allowed_globals(),
            **_weights_only_unpickler._get_user_allowed_globals(),
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"weights_only does not allow {module}.{name}")
        return allowed[f"{module}.{name}"]


def _moved(value: Any, device: str | torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if isinstance(value, tuple):
        return tuple(_moved(item, device) for item in value)
    return value
