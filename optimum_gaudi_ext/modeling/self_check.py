"""Compares a kernel on this card with the stock code on the CPU, before it trains."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from optimum_gaudi_ext.modeling.replacement import Example, Replacement, sample
from optimum_gaudi_ext.planning.messages import in_one_line
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime import card

# The error of each result and gradient, relative to its norm. Rounding gives a fifth or less.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 4e-2}


class Outcome(NamedTuple):
    error: float = 0.0
    fault: str | None = None


_Case = tuple[Example, torch.dtype]
_outcomes: dict[tuple[Any, ...], Outcome] = {}  # Once for each process.


def check(replacement: Replacement, layers: Iterable[Any], dtypes: set[Any], plan: Plan) -> Any:
    """The first fault or the largest error, or None if there is no example.

    `dtypes` are those of the model's weights.
    """
    autocast, backend = plan.mixed_precision in ("bf16", "fp8"), plan.compile_backend
    cases = {
        (replacement.name, example.label, dtype, autocast, backend): (example, dtype)
        for layer in layers
        for example in replacement.examples(layer)
        for dtype in card.KERNEL_DTYPES
        if autocast or dtype in dtypes
    }
    if new := {key: case for key, case in cases.items() if key not in _outcomes}:
        with torch.inference_mode(False), torch.enable_grad():
            _outcomes.update(zip(new, _compare(list(new.values()), autocast, backend), strict=True))
    outcomes = (_outcomes[key] for key in cases)
    return max(outcomes, key=lambda found: math.inf if found.fault else found.error, default=None)


def _compare(cases: list[_Case], autocast: bool, backend: str | None) -> list[Outcome]:
    inputs = [[x.bfloat16().float() for x in example.inputs()] for example, _ in cases]
    expected = _with_gradients([example.stock for example, _ in cases], inputs, False, None)
    try:
        on_the_card = [
            [x.to("hpu", dtype) for x in given]
            for given, (_, dtype) in zip(inputs, cases, strict=True)
        ]
        kernels = [example.kernel for example, _ in cases]
        found = _with_gradients(kernels, on_the_card, autocast, backend)
        return [_outcome(*each, autocast) for each in zip(cases, found, expected, strict=True)]
    except Exception as error:  # Whatever the SDK raises.
        if backend and not _compiles_anything(backend):  # So the run will go on in eager mode.
            return _compare(cases, autocast, None)
        return [Outcome(fault=f"it raised {in_one_line(error)}")] * len(cases)


def _compiles_anything(backend: str) -> bool:
    with suppress(Exception):
        return bool(_with_gradients([torch.sin], [[sample(2).to("hpu")]], False, backend))
    return False


def _outcome(case: _Case, found: Any, expected: Any, autocast: bool) -> Outcome:
    (example, dtype), pairs = case, zip(found, expected, strict=True)
    errors = torch.stack([(x.cpu() - right).norm() / right.norm() for x, right in pairs])
    wrong = ~(errors <= _TOLERANCES[torch.bfloat16 if autocast else dtype])
    if not wrong.any():
        return Outcome(errors.max().item())
    what, size = "result" if wrong[0] else "gradient", errors[wrong][0]
    where = f"({example.label}, {str(dtype).removeprefix('torch.')})"
    return Outcome(fault=f"its {what} differs from the stock one by {size:.1%} {where}")


def _call_each(functions: list[Any], inputs: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    return [function(*given).float() for function, given in zip(functions, inputs, strict=True)]


def _with_gradients(functions: Any, inputs: Any, autocast: bool, backend: str | None) -> list[Any]:
    """Each function's result and gradients, from one graph: each takes the compiler a while."""
    leaves = [[x.detach().requires_grad_() for x in given] for given in inputs]
    run = torch.compile(_call_each, backend=backend, dynamic=False) if backend else _call_each
    loud = torch._dynamo.config.patch(suppress_errors=False, recompile_limit=256)
    with loud, torch.autocast("hpu", torch.bfloat16, enabled=autocast):
        results = run(functions, leaves)
    torch.autograd.backward(results, [sample(*x.shape, seed=99).to(x.device) for x in results])
    return [
        [x.detach().float() for x in (result, *(leaf.grad for leaf in given))]
        for result, given in zip(results, leaves, strict=True)
    ]
