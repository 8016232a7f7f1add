"""Readies a model for the planned device, before it moves there."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from optimum_gaudi_ext.modeling import attention
from optimum_gaudi_ext.modeling.introspection import stock_models
from optimum_gaudi_ext.modeling.registry import REPLACEMENTS
from optimum_gaudi_ext.modeling.versions import TRANSFORMERS_RELEASE
from optimum_gaudi_ext.planning.inputs import OpLists
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION


def prepare_model(
    model: torch.nn.Module,
    plan: Plan,
    attn_implementation: str | None = None,
    skipped: Collection[str] = (),
) -> Plan:
    """Apply the replacements. Returns the plan, with what was applied and why the rest was not.

    It serves trained, reference and reward models alike, and is safe to repeat.
    """
    if attn_implementation and (plan.device == "hpu" or attn_implementation != FUSED_ATTENTION):
        attention.choose(model, attn_implementation)
    if plan.device != "hpu":
        return plan
    no_kernels, rows = _why_no_kernels(plan, attn_implementation), []
    for replacement in REPLACEMENTS:
        why_not = no_kernels if replacement.is_kernel else None
        if replacement.name in skipped:
            why_not = "named by --skip_replacements"
        applied = 0
        for layer in _layers(model):
            if why_not:
                replacement.undo(layer)
            elif replacement.matches(layer):
                replacement.apply(layer)
                applied += 1
        reason = f"applied to {applied} module{'s' * (applied > 1)}" if applied else why_not
        rows.append((replacement.name, applied > 0, reason or "no module of this model matches"))
    return replace(plan, replacements=tuple(rows))


def uses_fused_attention(model: torch.nn.Module) -> bool | None:
    """None for a model with no part from Transformers."""
    in_use = [inner.config._attn_implementation for inner in stock_models(model)]
    return FUSED_ATTENTION in in_use if in_use else None


def check_replacement_names(names: object) -> None:
    known = [replacement.name for replacement in REPLACEMENTS]
    if not isinstance(names, list | tuple) or not all(name in known for name in names):
        raise GaudiError(
            f"--skip_replacements takes a list of names from {', '.join(known)}; not {names!r}."
        )


def _why_no_kernels(plan: Plan, attn_implementation: str | None) -> str | None:
    if TRANSFORMERS_RELEASE < (5,):
        return "kernels need Transformers 5"
    if attn_implementation not in (None, FUSED_ATTENTION):
        return f"--attn_implementation {attn_implementation} turns kernels off"
    if attn_implementation is None and plan.autocast_ops != OpLists():
        return "kernels ignore the Gaudi config's autocast lists"
    return None


def _layers(model: torch.nn.Module) -> Iterator[Any]:
    for module in list(model.modules()):  # Transformers keeps marked functions as layers too.
        yield from (module, *getattr(module, "_kernel_funcs", {}).values())
