"""The SDK's rotary kernel, where Transformers marks the rotation as replaceable."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import (
    Example,
    computes,
    forward_replacement,
    sample,
    samples,
)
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
    forms = {} if torch.compiler.is_compiling() else vars(cos).setdefault("kernel_forms", {})
    if (key := (q.dtype, id(sin))) not in forms:  # Made once, for all layers.
        forms[key] = _tables(cos.to(q.dtype), sin.to(q.dtype))
    *tables, positions = forms[key]
    return tuple(
        card.fused_rotary(x, *tables, positions.expand(len(x), -1)).to(x.dtype) for x in (q, k)
    )


def _tables(cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The kernel looks positions up in a table, and these are the rows already looked up."""
    rows, length, width = cos.shape
    positions = torch.arange(rows * length, device=cos.device).view(rows, length)
    return cos.reshape(1, 1, -1, width), sin.reshape(1, 1, -1, width), positions


def examples(layer: Any) -> Iterator[Example]:
    """The layer does not know its head size. Rows share positions, or have their own."""

    def run(function: Any, rows: int, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        angles = 3 * sample(rows, 24, q.shape[-1] // 2).repeat(1, 1, 2)
        cos, sin = (table.to(q) for table in (angles.cos(), angles.sin()))
        return torch.cat(function(layer, q, k, cos, sin), dim=1)

    for rows, size in ((1, 128), (2, 64), (1, 80), (2, 256)):
        stock, kernel = (functools.partial(run, f, rows) for f in (type(layer).forward, forward))
        inputs = functools.partial(samples, (2, 4, 24, size), (2, 2, 24, size))
        yield Example(f"heads of {size}", stock, kernel, inputs)


FUSED_ROTARY = forward_replacement("fused_rotary", matches, forward, examples=examples)
