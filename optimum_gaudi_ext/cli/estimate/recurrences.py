"""Spares a trace the Python loop in which a recurrent layer walks along a row.

Such a layer needs the same for each token, wherever it stands. So it runs on the same tokens,
folded into many short rows, and its loop takes a few turns.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from transformers import Cache

from optimum_gaudi_ext.cli.estimate.meter import Meter
from optimum_gaudi_ext.cli.estimate.weights import decoder_layers

# These count operators. A short row costs a state more than its share, so it takes several turns.
_MOST_WITHOUT_A_LOOP, _LEAST_IN_HALF_A_LOOP = 500, 100
_LEAST_LENGTH = 32

ShortRows = dict[tuple[type, int], int | None]  # For a class and a length, what it is folded to.


def fold_recurrences(model: torch.nn.Module, meter: Meter, found: ShortRows) -> None:
    """`found` is filled as the layers run, for the next trace of this model."""

    def forward(kind: type, own: Callable[..., Any], *given: Any, **options: Any) -> Any:
        hidden = given[0] if given else options.get("hidden_states")
        if not (isinstance(hidden, torch.Tensor) and hidden.dim() == 3) or meter.counts_operators:
            return own(*given, **options)
        rows, length, _ = hidden.shape
        folded = functools.partial(_folded, own, (given, options), rows, length)
        if (kind, length) not in found:
            found[kind, length] = _short_length(folded, length, meter)
        if (short := found[kind, length]) is None:
            return own(*given, **options)
        return folded(min(range(short, 2 * short + 1, short // 8), key=lambda n: -length % n))

    for part in {part for layer in decoder_layers(model) for part in layer.children()}:
        part.forward = functools.partial(forward, type(part), part.forward)


def _short_length(folded: Callable[[int], Any], length: int, meter: Meter) -> int | None:
    """None if the operators don't grow in number with the length, or if it won't be folded."""

    def count(short: int, most: float = float("inf")) -> int:
        return meter.count_operators(functools.partial(folded, short), most)

    try:
        if count(length, _MOST_WITHOUT_A_LOOP) <= _MOST_WITHOUT_A_LOOP:
            return None
        short, of_half = _LEAST_LENGTH, count(_LEAST_LENGTH // 2)
        while 2 * short <= length:
            if (of_all := count(short)) - of_half >= _LEAST_IN_HALF_A_LOOP:
                return short
            short, of_half = 2 * short, of_all
    except Exception:  # It then runs as it is, and any fault of its own shows there.
        return None
    return None


def _folded(function: Callable[..., Any], inputs: Any, rows: int, length: int, short: int) -> Any:
    parts = -(-length // short)

    def fold(x: Any) -> Any:
        if isinstance(x, Cache):  # It has a state for each row, and only generating reads it.
            return None
        if not (isinstance(x, torch.Tensor) and x.shape[:2] in ((rows, length), (1, length))):
            return x
        if missing := parts * short - length:
            x = torch.cat([x, x[:, :missing]], dim=1)
        return x.expand(rows, *x.shape[1:]).reshape(rows * parts, short, *x.shape[2:])

    def unfold(x: torch.Tensor) -> torch.Tensor:
        is_folded = x.shape[:2] == (rows * parts, short)
        return x.reshape(rows, -1, *x.shape[2:])[:, :length] if is_folded else x

    given, options = _pytree.tree_map(fold, inputs)
    return _pytree.tree_map_only(torch.Tensor, unfold, function(*given, **options))
