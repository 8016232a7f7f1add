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
from optimum_gaudi_ext.modeling.shared_work import made_of, opaque
from optimum_gaudi_ext.modeling.standing import runs
from optimum_gaudi_ext.runtime import card

# For the stock `forward`. Compiled, it would hand a call with the layer itself back to ours.
_NO_LAYER = torch.nn.Identity()


def matches(layer: Any) -> bool:
    if getattr(layer, "kernel_layer_name", None) != "rotary_pos_emb":
        return False
    q, angles = sample(2, 3, 5, 8), sample(2, 5, 4).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    expected = q * cos[:, None] + torch.cat([-q[..., 4:], q[..., :4]], dim=-1) * sin[:, None]
    return computes(expected, lambda: torch.stack(type(layer).forward(_NO_LAYER, q, q, cos, sin)))


def forward(self: Any, q: Any, k: Any, cos: Any, sin: Any, *more: Any, **options: Any) -> Any:
    fits = q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape[1:] == q.shape[2:]
    plain = not (more or options or cos.requires_grad) and q.shape[2:] == k.shape[2:]
    obstacle = None if fits and plain else "the rotation is not that of whole heads"
    obstacle = obstacle if q.dtype in card.KERNEL_DTYPES else "the heads are in fp16"
    if q.device.type != "hpu" or not runs("fused_rotary", obstacle):
        return type(self).forward(_NO_LAYER, q, k, cos, sin, *more, **options)
    tables = _tables(cos, sin, q.dtype, q.shape[0])
    return tuple(card.fused_rotary(x, *tables).to(x.dtype) for x in (q, k))


@opaque
def _tables(cos: Any, sin: Any, dtype: torch.dtype, rows: int) -> tuple[torch.Tensor, ...]:
    """The kernel looks positions up in a table, and these are the rows already looked up."""
    forms, (own_rows, length, width) = made_of.setdefault(cos, {}), cos.shape
    if (key := (dtype, id(sin), str(rows))) not in forms:  # A symbolic size has no hash.
        positions = torch.arange(own_rows * length, device=cos.device).view(own_rows, length)
        tables = (table.detach().to(dtype).reshape(1, 1, -1, width) for table in (cos, sin))
        forms[key] = (*tables, positions.expand(rows, -1))
    made: tuple[torch.Tensor, ...] = forms[key]
    return made


def examples(layer: Any) -> Iterator[Example]:
    """The layer does not know its head size. Rows share positions, or have their own."""

    def run(function: Any, angles: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        cos, sin = (table.to(q) for table in (angles.cos(), angles.sin()))
        return torch.cat(function(layer, q, k, cos, sin), dim=1)

    for rows, size in ((1, 128), (2, 64), (1, 80), (2, 256)):
        angles = 3 * sample(rows, 24, size // 2).repeat(1, 1, 2)
        stock, kernel = (functools.partial(run, f, angles) for f in (type(layer).forward, forward))
        inputs = functools.partial(samples, (2, 4, 24, size), (2, 2, 24, size))
        yield Example(f"heads of {size}", stock, kernel, inputs)


FUSED_ROTARY = forward_replacement("fused_rotary", matches, forward, examples=examples)
