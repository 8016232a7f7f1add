"""Rotary embeddings that are written with complex tensors, which the HPU lacks."""

import copy
import sys
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import Replacement
from optimum_gaudi_ext.runtime.attributes import swapped


@dataclass
class _Complex:
    """Two real tensors, with as much of a tensor's interface as those models use."""

    real: torch.Tensor
    imag: torch.Tensor

    def __mul__(self, other: Any) -> "_Complex":
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return _Complex(real, self.real * other.imag + self.imag * other.real)

    def __getitem__(self, index: Any) -> "_Complex":
        return _Complex(self.real[index], self.imag[index])

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "ndim", "shape"):
            return getattr(self.real, name)
        if name not in ("to", "unsqueeze", "view"):
            raise AttributeError(f"The HPU has no complex tensors, and ours have no `{name}`.")
        return lambda *given: _Complex(*(getattr(x, name)(*given) for x in (self.real, self.imag)))


def _polar(length: torch.Tensor, angle: torch.Tensor) -> Any:
    if angle.device.type != "hpu":
        return torch.polar(length, angle)
    return _Complex(length * angle.cos(), length * angle.sin())


def _view_as_complex(pairs: torch.Tensor) -> Any:
    return (
        _Complex(*pairs.unbind(-1)) if pairs.device.type == "hpu" else torch.view_as_complex(pairs)
    )


def _view_as_real(value: Any) -> torch.Tensor:
    ours = isinstance(value, _Complex)
    return torch.stack([value.real, value.imag], dim=-1) if ours else torch.view_as_real(value)


# What such a model's file gets for `torch`. It calls these from plain functions, with no hook.
_TORCH = ModuleType("torch")
vars(_TORCH).update(
    vars(torch), polar=_polar, view_as_complex=_view_as_complex, view_as_real=_view_as_real
)


def _matches(layer: Any) -> bool:
    if hasattr(layer, "freqs_ci"):  # Llama 4's vision tower, which keeps a table.
        return True
    buffers = dict(layer.named_buffers(recurse=False))
    if "inv_freq" not in buffers:
        return False
    stand_in = copy.copy(layer)
    stand_in._buffers = {name: torch.ones(b.shape, device="cpu") for name, b in buffers.items()}
    x, positions = torch.ones(1, 1, 1, device="cpu"), torch.zeros(1, 1, device="cpu").long()
    try:
        return bool(type(layer).forward(stand_in, x, positions).is_complex())
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError):
        return False


def forward(self: Any, *given: Any) -> Any:
    with swapped(self, "freqs_ci", torch.view_as_real(self.freqs_ci)):
        return _view_as_complex(type(self).forward(self, *given))


def _apply(layer: Any) -> None:
    vars(sys.modules[type(layer).__module__])["torch"] = _TORCH
    if (table := getattr(layer, "freqs_ci", None)) is not None:
        del layer.freqs_ci
        layer.freqs_ci = table.clone()  # No buffer now, so it stays on the CPU.
        layer.forward = MethodType(forward, layer)


REAL_ROTARY = Replacement("real_rotary", _matches, _apply, is_kernel=False)
