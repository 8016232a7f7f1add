"""Model FLOPs utilization: the time that a run's batches would take at the card's peak."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from optimum_gaudi_ext.checkpoints.generators import Generators
from optimum_gaudi_ext.modeling.flops import FlopCount, Pass, Shapes
from optimum_gaudi_ext.modeling.walks import parameters_of
from optimum_gaudi_ext.planning.messages import in_one_line

_LOG = logging.getLogger("optimum_gaudi_ext")
_MOST_TRACES = 40
_TOLERANCE, _REACH = 1e-3, 1.25  # Of a fit: its relative error, and how far past its lengths.


def shapes_of(batch: Mapping[str, Any]) -> Shapes:
    return tuple((name, x.shape, x.dtype) for name, x in batch.items() if torch.is_tensor(x))


class Utilization:
    """It works only at a log. Once it can't be right, it gives NaN for the rest of the run."""

    def __init__(self, passes: Sequence[Pass], peak: float, is_sharded: bool) -> None:
        self._peak = peak
        self._watched = [] if is_sharded else [one.model for one in passes if one.trains]
        self._trained = self._what_trains()
        self._count: Callable[[Shapes], float] | None = None
        try:
            self._count = _Fitted(FlopCount(passes))
        except Exception as error:  # A metric must not end a run.
            self._give_up(error)

    def seconds_at_peak(self, batches: Mapping[Shapes, int]) -> float:
        if self._count and self._trained != self._what_trains():
            self._give_up(RuntimeError("other weights train by now"))
        if self._count is None:
            return math.nan
        try:
            return sum(self._count(shapes) * n for shapes, n in batches.items()) / self._peak
        except Exception as error:  # Such as a shape that depends on a value.
            self._give_up(error)
            return math.nan

    def _what_trains(self) -> list[bool]:
        return [weight.requires_grad for model in self._watched for weight in parameters_of(model)]

    def _give_up(self, error: Exception) -> None:
        self._count, self._watched = None, []
        _LOG.info("The logs have no mfu: %s", in_one_line(error))


class _Fitted:
    """Traces a few shapes. Among those that differ only in length, the count is a quadratic."""

    def __init__(self, trace: Callable[[Shapes], int]) -> None:
        self._trace, self._traces = trace, 0
        self._known: dict[Shapes, float] = {}
        self._traced: dict[Any, dict[tuple[int, ...], int]] = {}

    def __call__(self, shapes: Shapes) -> float:
        if shapes not in self._known:
            family = tuple((name, shape[:-1], dtype) for name, shape, dtype in shapes)
            lengths = tuple(shape[-1] for _, shape, _ in shapes if shape)
            traced = self._traced.setdefault(family, {})
            if (flops := _predicted(traced, lengths)) is None:
                if (traces := self._traces + 1) > _MOST_TRACES:
                    raise RuntimeError("the batches have too many shapes to trace")
                with Generators().kept():
                    flops = traced[lengths] = self._trace(shapes)
                self._traces = traces
            self._known[shapes] = flops
        return self._known[shapes]


def _predicted(traced: Mapping[tuple[int, ...], int], lengths: tuple[int, ...]) -> float | None:
    """None, unless these settle it, and a quadratic fits more of them than it has terms."""
    if not traced or (np.array(lengths) > _REACH * (longest := np.max([*traced], 0))).any():
        return None
    pairs = itertools.combinations_with_replacement(range(len(lengths) + 1), 2)
    scaled = np.insert(np.array([*traced, lengths]) / longest.clip(1), 0, 1, axis=1)
    terms = np.stack([scaled[:, one] * scaled[:, other] for one, other in pairs], axis=1)
    known, new, counts = terms[:-1], terms[-1], np.array([*traced.values()], dtype=float)
    shares, _, rank, _ = np.linalg.lstsq(known.T, new, rcond=1e-10)
    fitted = known @ np.linalg.lstsq(known, counts, rcond=1e-10)[0]
    # The last term keeps the fit's error from being magnified.
    is_settled = np.allclose(shares @ known, new, rtol=0, atol=1e-9) and abs(shares).sum() < 10
    is_confirmed = len(traced) > rank and np.allclose(fitted, counts, rtol=_TOLERANCE)
    return float(shares @ counts) if is_settled and is_confirmed else None
