"""The SDK's rotary kernel, where Transformers marks the rotation as replaceable."""

from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import computes, forward_replacement, sample
from optimum_gaudi_ext.runtime import card


def matches(layer: Any) -> bool:
    if getattr(layer, "kernel_layer_name", None) != "rotary_pos_emb":
        return False
    q, angles = sample(2, 3, 5, 8), sample(2, 5, 4).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    expected = q * cos[:, None] + torch.cat([-q[..., 4:], q[..., :4]], dim=-1) * sin[:, None]
    return computes(expected, lambda: torch.stack(type(layer).forward(layer, q, q, cos, sin)))


def forward(self: Any, q: Any, k: Any, cos: Any, sin: Any, *more: Any, **options: Any) -> Any:
    fits = q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape[1:] == q.shape[2:]
    plain = not (more or options or cos.requires_grad) and q.shape[2:] == k.shape[2:]
    if not (q.device.type == "hpu" and q.dtype in card.KERNEL_DTYPES and fits and plain):
        return type(self).forward(self, q, k, cos, sin, *more, **options)
    # The kernel looks positions up in a table, and these are the rows already looked up.
    rows, length, width = cos.shape
    positions = torch.arange(rows * length, device=q.device).view(rows, length)
    tables = (cos.reshape(1, 1, -1, width), sin.reshape(1, 1, -1, width))
    return tuple(
        card.fused_rotary(x, *tables, positions.expand(len(x), -1)).to(x.dtype) for x in (q, k)
    )


FUSED_ROTARY = forward_replacement("fused_rotary", matches, forward)
