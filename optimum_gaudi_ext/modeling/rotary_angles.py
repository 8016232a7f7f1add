"""Keeps rotary angles in fp32. bf16 can't tell neighbouring positions apart beyond 256."""

from contextlib import suppress
from types import MethodType
from typing import Any

import torch


class _InFp32:
    # Named `forward`, so that a pickled layer comes back with its class's own.
    def forward(self: Any, *positional: Any, **keywords: Any) -> Any:
        for name, exact in self.fp32_frequencies.items():
            held = getattr(self, name)
            if held.dtype != torch.float32:  # DeepSpeed and --bf16_full_eval cast buffers too.
                setattr(self, name, exact.to(held.device))
        with torch.autocast("hpu", enabled=False):  # The user's own lists may name `mul` or `cos`.
            return type(self).forward(self, *positional, **keywords)


def keep_angles_in_fp32(model: torch.nn.Module) -> None:
    for layer in model.modules():
        only_makes_angles = _frequencies(layer) and next(layer.parameters(), None) is None
        if only_makes_angles and "forward" not in vars(layer):
            vars(layer)["fp32_frequencies"] = _exact_frequencies(layer)
            layer.forward = MethodType(_InFp32.forward, layer)


def _frequencies(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = layer.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name.endswith("inv_freq")}


def _exact_frequencies(layer: Any) -> dict[str, torch.Tensor]:
    """`model.to(torch.bfloat16)` has rounded them, but a new layer of the same config has not."""
    held = _frequencies(layer)
    if any(buffer.dtype != torch.float32 for buffer in held.values()) and hasattr(layer, "config"):
        with suppress(TypeError):  # Some are built from more than a config.
            held |= {
                name: fresh
                for name, fresh in _frequencies(type(layer)(layer.config)).items()
                if torch.equal(fresh.to(held[name]), held[name])
            }
    return {
        name: buffer.clone()
        for name, buffer in held.items()
        if buffer.dtype == torch.float32 and not buffer.is_meta
    }
