"""The SDK's RMSNorm and rotary kernels, in the layers that Transformers marks as replaceable.

Hub kernels take the same places: the `forward` of one layer object, never of its class.
"""

import inspect
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any

import torch

from optimum_gaudi_ext.runtime import card

_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


class _RmsNorm:
    # Named `forward`, so that a pickled layer comes back with its class's own.
    def forward(self: Any, hidden_states: torch.Tensor) -> Any:
        weight = self.weight
        if hidden_states.device.type != "hpu" or weight.dtype not in _KERNEL_DTYPES:
            return type(self).forward(self, hidden_states)
        # The kernel takes one dtype.
        return card.fused_rms_norm(hidden_states.to(weight.dtype), weight, self.variance_epsilon)


class _Rotary:
    def forward(self: Any, q: Any, k: Any, cos: Any, sin: Any, *more: Any, **options: Any) -> Any:
        fits = q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape[1:] == q.shape[2:]
        plain = not (more or options or cos.requires_grad) and q.shape[2:] == k.shape[2:]
        if not (q.device.type == "hpu" and q.dtype in _KERNEL_DTYPES and fits and plain):
            return type(self).forward(self, q, k, cos, sin, *more, **options)
        # The kernel looks positions up in a table, and these are the rows already looked up.
        rows, length, width = cos.shape
        positions = torch.arange(rows * length, device=q.device).view(rows, length)
        tables = (cos.reshape(1, 1, -1, width), sin.reshape(1, 1, -1, width))
        return tuple(
            card.fused_rotary(x, *tables, positions.expand(len(x), -1)).to(x.dtype) for x in (q, k)
        )


def fuse_layers(model: torch.nn.Module) -> None:
    kinds = {"RMSNorm": (_RmsNorm, _is_plain_norm), "rotary_pos_emb": (_Rotary, _is_plain_rotation)}
    verdicts: dict[type, bool] = {}
    for layer in _layers(model):
        kind = kinds.get(getattr(layer, "kernel_layer_name", ""))
        if kind is None or "forward" in vars(layer):
            continue
        if type(layer) not in verdicts:
            verdicts[type(layer)] = _holds(kind[1], layer)
        if verdicts[type(layer)]:
            layer.forward = MethodType(kind[0].forward, layer)  # type: ignore[attr-defined]


def unfuse_layers(model: torch.nn.Module) -> None:
    for layer in _layers(model):
        if getattr(layer.forward, "__func__", None) in (_RmsNorm.forward, _Rotary.forward):
            del layer.forward


def _layers(model: torch.nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield from (module, *getattr(module, "_kernel_funcs", {}).values())


def _holds(check: Callable[[Any], bool], layer: Any) -> bool:
    """A mark is no proof: a subclass inherits it, whatever it computes. So try it, on the CPU."""
    try:
        return check(layer)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False


def _sample(*shape: int) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").float().sin().view(shape)


def _is_plain_norm(layer: Any) -> bool:
    if len(inspect.signature(type(layer).forward).parameters) != 2:
        return False
    x, weight = _sample(2, 8), _sample(8)
    found = type(layer).forward(SimpleNamespace(weight=weight, variance_epsilon=0.5), x)
    return torch.allclose(found, torch.nn.functional.rms_norm(x, [8], weight, 0.5), atol=1e-6)


def _is_plain_rotation(layer: Any) -> bool:
    q, angles = _sample(2, 3, 5, 8), _sample(2, 5, 4).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    expected = q * cos[:, None] + torch.cat([-q[..., 4:], q[..., :4]], dim=-1) * sin[:, None]
    found = type(layer).forward(layer, q, q, cos, sin)
    return all(torch.allclose(rotated, expected, atol=1e-6) for rotated in found)
