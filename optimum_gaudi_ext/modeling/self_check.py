"""Compares a kernel on this card with the stock code on the CPU, before it trains."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from optimum_gaudi_ext.modeling.replacement import Example, Replacement, sample
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime import card

# The error of each result and gradient, relative to its norm. Rounding gives a fifth or less.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 4e-2}


class Outcome(NamedTuple):
    error: float = 0.0
    fault: str | None = None


_outcomes: dict[tuple[str, str, torch.dtype, bool], Outcome] = {}  # Once for each process.


def check(replacement: Replacement, layers: Iterable[Any], dtypes: set[Any], plan: Plan) -> Any:
    """The first fault or the largest error, or None if there is no example.

    `dtypes` are those of the model's weights.
    """
    autocast = plan.mixed_precision in ("bf16", "fp8")
    outcomes = []
    for example in (example for layer in layers for example in replacement.examples(layer)):
        for dtype in (kind for kind in card.KERNEL_DTYPES if autocast or kind in dtypes):
            key = (replacement.name, example.label, dtype, autocast)
            if key not in _outcomes:
                _outcomes[key] = _compare(example, dtype, autocast)
            outcomes.append(_outcomes[key])
    return max(outcomes, key=lambda found: math.inf if found.fault else found.error, default=None)


def _compare(example: Example, dtype: torch.dtype, autocast: bool) -> Outcome:
    where = f"({example.label}, {str(dtype).removeprefix('torch.')})"
    inputs = [x.bfloat16().float() for x in example.inputs()]  # So that both get the same.
    with torch.inference_mode(False), torch.enable_grad():
        expected = _with_gradients(example.stock, inputs, False)
        try:
            on_the_card = [x.to("hpu", dtype) for x in inputs]
            found = _with_gradients(example.kernel, on_the_card, autocast)
            pairs = zip(found, expected, strict=True)
            errors = torch.stack([(x.cpu() - right).norm() / right.norm() for x, right in pairs])
        except Exception as error:  # Whatever the SDK raises.
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            return Outcome(fault=f"it raised {cause} {where}")
    wrong = ~(errors <= _TOLERANCES[torch.bfloat16 if autocast else dtype])
    if wrong.any():
        what, size = "result" if wrong[0] else "gradient", errors[wrong][0]
        return Outcome(fault=f"its {what} differs from the stock one by {size:.1%} {where}")
    return Outcome(errors.max().item())


def _with_gradients(run: Any, inputs: list[torch.Tensor], autocast: bool) -> list[torch.Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.autocast("hpu", torch.bfloat16, enabled=autocast):
        result = run(*leaves).float()
    gradients = torch.autograd.grad(
        result, leaves, sample(*result.shape, seed=99).to(result.device)
    )
    return [x.detach().float() for x in (result, *gradients)]
