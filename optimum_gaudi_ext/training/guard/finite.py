"""Finds NaN and infinity, without a read from the device at each step."""

import math
from typing import Any

import torch

_MOST_HELD = 1000


class GradientNorms:
    """Holds each step's norm where it was computed, and reads many at once."""

    def __init__(self, step: int = 0, newest: float | None = None) -> None:
        self._step, self._newest = step, newest
        self._held: list[tuple[int, Any, bool]] = []
        self._bad_steps: list[int] = []

    @property
    def is_full(self) -> bool:
        return len(self._held) >= _MOST_HELD

    @property
    def has_unread(self) -> bool:
        return bool(self._held)

    def hold(self, step: int, norm: Any, may_overflow: bool) -> None:
        if norm is not None and step > self._step:  # The end of an epoch repeats its last step.
            self._step = step
            self._held.append((step, _local(norm), may_overflow))

    def newest(self, known: float | None = None) -> float | None:
        """It is read now, unless a log has made it `known`."""
        if self._held and self._held[-1][0] == self._step:
            step, norm, may_overflow = self._held.pop()
            self._note(step, norm if known is None else known, may_overflow)
        return self._newest

    def take_bad_steps(self, reads_all: bool) -> list[int]:
        """Without `reads_all`, the earlier ones are read only to trace a bad newest one back."""
        if reads_all or self._bad_steps:
            held, self._held = self._held, []
            norms: Any = [norm for _, norm, _ in held]
            if len(norms) > 1 and all(map(torch.is_tensor, norms)):
                norms = torch.stack(norms).cpu()
            for (step, _, may_overflow), norm in zip(held, norms, strict=True):
                self._note(step, norm, may_overflow)
        bad, self._bad_steps = sorted(self._bad_steps), []
        return bad

    def _note(self, step: int, norm: Any, may_overflow: bool) -> None:
        value = float(norm)
        if step == self._step:
            self._newest = value
        if not (0 <= value < math.inf or may_overflow):  # DeepSpeed reports such a norm as -1.
            self._bad_steps.append(step)


def drop_gradients(model: torch.nn.Module) -> None:
    """After clipping by a norm that is not finite, each gradient is 0 or NaN."""
    for weight in model.parameters():
        if weight.grad is not None:
            _local(weight.grad).nan_to_num_(0.0, 0.0, 0.0)


def weights_are_finite(model: torch.nn.Module) -> bool:
    """Of those that this rank trains. Minus infinity passes: models use it as a mask."""
    trained = (getattr(w, "ds_tensor", w) for w in model.parameters() if w.requires_grad)
    shards = (_local(weight.detach()) for weight in trained)
    tops = [shard.max() for shard in shards if shard.numel() and not shard.is_complex()]
    if len({top.dtype for top in tops}) > 1:
        tops = [top.float() for top in tops]
    return not tops or float(torch.stack([top.to(tops[0].device) for top in tops]).max()) < math.inf


def _local(value: Any) -> Any:
    return value.to_local() if hasattr(value, "to_local") else value
