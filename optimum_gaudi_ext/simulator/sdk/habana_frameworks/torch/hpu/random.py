from collections.abc import Sequence

import torch

from habana_frameworks.torch import _device
from habana_frameworks.torch.hpu._index import DeviceLike, require_own_card

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "manual_seed",
    "manual_seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def get_rng_state(device: DeviceLike = "hpu") -> torch.Tensor:
    require_own_card(device)
    return _device.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "hpu") -> None:
    require_own_card(device)
    _device.generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(states: Sequence[torch.Tensor]) -> None:
    if len(states) != 1:
        raise RuntimeError(f"A process has one HPU generator, but got {len(states)} states.")
    set_rng_state(states[0])


def manual_seed(seed: int) -> None:
    _device.generator.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)
