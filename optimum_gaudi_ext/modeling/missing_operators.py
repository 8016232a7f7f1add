"""Operators that models use and the SDK would hand to the CPU, built from those that it has."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.modeling.replacement import Replacement


def solve_triangular(
    matrix: torch.Tensor,
    known: torch.Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> torch.Tensor:
    """Forward substitution by blocks: each round doubles the inverted blocks on the diagonal."""
    size, dtype = matrix.shape[-1], known.dtype
    with torch.autocast(matrix.device.type, enabled=False):
        lower, known = (matrix.mT if upper else matrix).float(), known.float()
        numbers = torch.arange(size, device=matrix.device)
        inverse = (numbers[:, None] == numbers).float()
        if not unitriangular:
            inverse = inverse / lower.diagonal(dim1=-2, dim2=-1)[..., None]
        for level in range((size - 1).bit_length()):
            block = numbers // 2**level
            joins_two = (block[:, None] == block + 1) & (block % 2 == 0)
            inverse = inverse - inverse @ torch.where(joins_two, lower, 0) @ inverse
        inverse = inverse.mT if upper else inverse
        return (inverse @ known if left else known @ inverse).to(dtype)


def histc(values: torch.Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> torch.Tensor:
    wide = values.flatten().float()
    if min == max:
        low, high = wide.min(), wide.max()
        min, max = low - (low == high).float(), high + (low == high).float()
    inside = (wide >= min) & (wide <= max)
    places = torch.where(inside, (wide - min) * bins / (max - min), 0).long().clamp(max=bins - 1)
    return wide.new_zeros(bins).scatter_add(0, places, inside.float()).to(values.dtype)


def cummax(values: torch.Tensor, maxima: torch.Tensor, places: torch.Tensor, dim: int) -> None:
    """Each round looks twice as far back. Of equal values, torch names the last."""
    best = values.movedim(dim, -1)
    numbers = torch.arange(best.shape[-1], device=best.device)
    where = numbers.expand_as(best)
    for level in range((len(numbers) - 1).bit_length()):
        earlier = (numbers - 2**level).clamp(min=0)
        wins = (best[..., earlier] > best) | (best[..., earlier].isnan() & ~best.isnan())
        best, where = (torch.where(wins, x[..., earlier], x) for x in (best, where))
    maxima.copy_(best.movedim(-1, dim))
    places.copy_(where.movedim(-1, dim))


def unfold_backward(
    gradient: torch.Tensor, sizes: list[int], dim: int, size: int, step: int
) -> torch.Tensor:
    dim %= len(sizes)
    windows = gradient.movedim(dim, 0).movedim(-1, 1)
    starts = torch.arange(len(windows), device=gradient.device) * step
    places = starts[:, None] + torch.arange(size, device=gradient.device)
    total = gradient.new_zeros(sizes[dim], *windows.shape[2:])
    return total.index_put_((places,), windows, accumulate=True).movedim(0, dim).contiguous()


_KERNELS: dict[str, Callable[..., Any]] = {
    "linalg_solve_triangular": solve_triangular,
    "histc": histc,
    "_cummax_helper": cummax,
    "unfold_backward": unfold_backward,
}


@functools.cache  # A kernel lasts as long as its library.
def _library() -> torch.library.Library:
    """Through torch's dispatcher, so torch's own formulas give the gradients."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, kernel in _KERNELS.items():
            library.impl(operator, kernel, "HPU")
    return library


def _supply(_: Any) -> None:
    _library()


MISSING_OPERATORS = Replacement(
    "missing_operators",
    lambda model: isinstance(model, PreTrainedModel),
    _supply,
    lambda _: _library.cache_clear(),
    is_kernel=False,
)
