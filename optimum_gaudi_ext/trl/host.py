"""Stand-ins with which TRL's own code for GRPO and RLOO runs without waiting for the card."""

from typing import Any

import torch

from optimum_gaudi_ext.parallel.cpu_group import CpuGroup


class _Accelerator:
    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class OnTheHost(_Accelerator):
    """An accelerator whose `device` is the CPU."""

    device = torch.device("cpu")

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        parts = CpuGroup().gather(values.cpu())
        return parts[0] if len(parts) == 1 else torch.cat(torch.atleast_1d(parts))

    def reduce(self, values: torch.Tensor, reduction: str = "sum") -> torch.Tensor:
        parts = torch.stack(CpuGroup().gather(values.cpu()))
        return parts.sum(0) / len(parts) if reduction == "mean" else parts.sum(0)

    def gather_object(self, values: Any) -> Any:
        parts = CpuGroup().gather(values)
        return values if len(parts) == 1 else [value for part in parts for value in part]


class _Unread(torch.Tensor):
    def item(self) -> Any:
        return self.as_subclass(torch.Tensor)


class ForMetrics(_Accelerator):
    """An accelerator of whose results `item()` gives a tensor, to be read later."""

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return _unread(self.real.gather(values.detach()))

    def gather_for_metrics(self, values: torch.Tensor) -> torch.Tensor:
        return _unread(self.real.gather_for_metrics(values.detach()))

    def reduce(self, values: torch.Tensor, *positional: Any, **keywords: Any) -> torch.Tensor:
        return _unread(self.real.reduce(values.detach(), *positional, **keywords))


def _unread(values: torch.Tensor) -> torch.Tensor:
    return values.as_subclass(_Unread)


def nanmin(values: torch.Tensor) -> torch.Tensor:
    """With no mask that selects. It is NaN if all are."""
    missing = values.isnan()
    return values.masked_fill(missing, torch.inf).min().masked_fill(missing.all(), torch.nan)


def nanmax(values: torch.Tensor) -> torch.Tensor:
    return -nanmin(-values)
