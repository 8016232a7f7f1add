import torch

DeviceLike = torch.device | str | int | None


def index_of(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return device or 0
    return torch.device(device).index or 0


def require_own_card(device: DeviceLike) -> None:
    if index_of(device) > 0:
        raise RuntimeError(f"A process has one card, hpu:0, whatever its rank; got {device!r}.")
