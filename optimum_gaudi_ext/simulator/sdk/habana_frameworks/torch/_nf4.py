"""`torch.ops.hpu.dequantize_nf4`, with a byte's first value in its high half, as since 1.22."""

import torch

# The quantiles of a normal distribution that the QLoRA paper defines.
_OFFSET = 0.9677083


def _levels() -> torch.Tensor:
    above, below = (torch.special.ndtri(torch.linspace(_OFFSET, 0.5, n)[:-1]) for n in (9, 8))
    levels: torch.Tensor = torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]
    return levels


def _dequantize(
    packed: torch.Tensor, absmax: torch.Tensor, block: int, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten().long()
    values = _levels()[codes] * absmax.float().repeat_interleave(block)[: len(codes)]
    return values[: torch.Size(shape).numel()].view(shape).to(dtype)


library = torch.library.Library("hpu", "FRAGMENT")
library.define(
    "dequantize_nf4(Tensor input, Tensor absmax, int blocksize, int[] out_shape, "
    "ScalarType out_dtype) -> Tensor"
)
library.impl("dequantize_nf4", _dequantize, "CPU")
library.impl(
    "dequantize_nf4", lambda x, _, __, shape, dtype: x.new_empty(shape, dtype=dtype), "Meta"
)
