"""Keeps rotary angles in fp32. bf16 can't tell neighbouring positions apart beyond 256."""

import copy
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import MethodType
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import computes, forward_replacement, sample


def matches(layer: torch.nn.Module) -> bool:
    return bool(_frequencies(layer)) and next(layer.parameters(), None) is None


def forward(self: Any, *positional: Any, **keywords: Any) -> Any:
    _restore(self)  # FSDP casts buffers by itself.
    casts = torch.is_autocast_enabled("hpu")  # The user's own lists may name `mul` or `cos`.
    with torch.autocast("hpu", enabled=False) if casts else nullcontext():
        given = (
            (*positional, keywords["position_ids"]) if "position_ids" in keywords else positional
        )
        is_usual = len(given) == len(positional) + len(keywords) == 2 and self._gaudi_is_plain
        if is_usual and torch.is_tensor(given[1]) and given[1].dim() == 2:
            return _plain(self, *given)
        return type(self).forward(self, *positional, **keywords)


def _restore(layer: Any) -> None:
    for name, exact in layer._gaudi_frequencies.items():
        held = getattr(layer, name)
        if held.dtype != torch.float32:
            setattr(layer, name, exact.to(held.device))


def _apply(self: Any, *positional: Any, **keywords: Any) -> Any:
    """Each cast of a model comes here. Undone only in `forward`, it would compile that twice."""
    type(self)._apply(self, *positional, **keywords)
    _restore(self)
    return self


def _plain(self: Any, x: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """What most models compute, in five operators where they take nine."""
    angles = (positions[..., None, None] * self.inv_freq.to(x.device).expand(2, -1)).flatten(-2)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _has_plain_angles(layer: Any) -> bool:
    """Other types of RoPE scale the result, or choose their frequencies by the row's length."""
    is_stock = type(layer).__module__.startswith("transformers.models.")
    if not (is_stock and getattr(layer, "rope_type", None) in ("default", "linear", "llama3")):
        return False
    if getattr(getattr(layer, "inv_freq", None), "ndim", None) != 1:
        return False
    probe = copy.copy(layer)
    probe._buffers = {**layer._buffers, "inv_freq": sample(len(layer.inv_freq))}
    given = sample(2, 3, 4).bfloat16(), (99 * sample(2, 3)).long().abs()
    return computes(
        torch.stack(_plain(probe, *given)), lambda: torch.stack(type(layer).forward(probe, *given))
    )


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
    layer._gaudi_frequencies = getattr(layer, "_gaudi_frequencies", {}) | exact
    _restore(layer)
    layer._apply = MethodType(_apply, layer)
    layer._gaudi_is_plain = _has_plain_angles(layer)
    _NEW_FORWARD.apply(layer)


def undo(layer: Any) -> None:
    if getattr(vars(layer).get("_apply"), "__func__", None) is _apply:
        del layer._apply
    _NEW_FORWARD.undo(layer)


def _frequencies(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = layer.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name.endswith("inv_freq")}


_NEW_FORWARD = forward_replacement("fp32_rotary_angles", matches, forward, is_kernel=False)
FP32_ROTARY_ANGLES = replace(_NEW_FORWARD, apply=apply, undo=undo)
