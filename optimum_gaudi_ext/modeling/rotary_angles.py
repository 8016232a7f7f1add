"""Keeps rotary angles in fp32. bf16 can't tell neighbouring positions apart beyond 256."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import forward_replacement


def matches(layer: torch.nn.Module) -> bool:
    return bool(_frequencies(layer)) and next(layer.parameters(), None) is None


def forward(self: Any, *positional: Any, **keywords: Any) -> Any:
    for name, exact in self.fp32_frequencies.items():
        held = getattr(self, name)
        if held.dtype != torch.float32:  # DeepSpeed and --bf16_full_eval cast buffers too.
            setattr(self, name, exact.to(held.device))
    with torch.autocast("hpu", enabled=False):  # The user's own lists may name `mul` or `cos`.
        return type(self).forward(self, *positional, **keywords)


def apply(layer: Any) -> None:
    """`model.to(torch.bfloat16)` has rounded the frequencies, but not those of a new layer."""
    held = _frequencies(layer)
    if any(buffer.dtype != torch.float32 for buffer in held.values()) and hasattr(layer, "config"):
        with suppress(TypeError):  # Some are built from more than a config.
            held |= {
                name: fresh
                for name, fresh in _frequencies(type(layer)(layer.config)).items()
                if torch.equal(fresh.to(held[name]), held[name])
            }
    exact = {k: v.clone() for k, v in held.items() if v.dtype == torch.float32 and not v.is_meta}
    layer.fp32_frequencies = getattr(layer, "fp32_frequencies", {}) | exact
    _NEW_FORWARD.apply(layer)


def _frequencies(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = layer.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name.endswith("inv_freq")}


_NEW_FORWARD = forward_replacement("fp32_rotary_angles", matches, forward, is_kernel=False)
FP32_ROTARY_ANGLES = replace(_NEW_FORWARD, apply=apply)
