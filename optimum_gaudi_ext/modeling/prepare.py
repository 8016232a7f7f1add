"""Readies a model for the planned device, before it moves there."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import PretrainedConfig

from optimum_gaudi_ext.modeling import attention, pickling, self_check, shared_work, standing
from optimum_gaudi_ext.modeling.introspection import stock_models
from optimum_gaudi_ext.modeling.quantized import check_quantization
from optimum_gaudi_ext.modeling.registry import REPLACEMENTS
from optimum_gaudi_ext.modeling.versions import TRANSFORMERS_RELEASE
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.inputs import OpLists
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.runtime.freeing import make_room_for, parameter_wrapper

_LEFT_OUT = (
    "The run goes on without {}. The stock code is right, but slower. Please report this, with the "
    "output of `gaudi-ext doctor --kernels`. --skip_replacements leaves a kernel out unchecked."
)


def prepare_model(
    model: torch.nn.Module,
    plan: Plan,
    attn_implementation: str | None = None,
    skipped: Collection[str] = (),
) -> tuple[Plan, list[str]]:
    """Apply the replacements. Returns the plan, which now lists them, and what to tell the user.

    It serves trained, reference and reward models alike, and is safe to repeat. All ranks call it.
    """
    if attn_implementation and (plan.device == "hpu" or attn_implementation != FUSED_ATTENTION):
        attention.choose(model, attn_implementation)
    if plan.device != "hpu":
        return plan, []
    check_quantization(model, plan)
    make_room_for(model)
    shared_work.models.update({id(inner): inner for inner in stock_models(model)})
    no_kernels, entries, left_out = _why_no_kernels(plan, attn_implementation), [], []
    layers, dtypes = list(_layers(model)), {weight.dtype for weight in model.parameters()}
    pickling.as_stock([*layers, *_configs(layers)])
    if wrapper := parameter_wrapper():
        pickling.as_plain_parameters(wrapper)
    for replacement in REPLACEMENTS:
        why_not = replacement.why_not(plan) or (no_kernels if replacement.is_kernel else None)
        if replacement.name in skipped:
            why_not = "named by --skip_replacements"
        matched = [] if why_not else list(filter(replacement.matches, layers))
        outcome = self_check.check(replacement, matched, dtypes, plan)
        if outcome and (fault := next(filter(None, CpuGroup().gather(outcome.fault)), None)):
            matched, why_not = [], f"on this card {fault}"
            left_out.append(f"{replacement.name}, because {why_not}")
        for layer in layers if why_not else matched:
            (replacement.undo if why_not else replacement.apply)(layer)
        reason = f"applied to {len(matched)} module{'s' * (len(matched) > 1)}"
        reason += f", {replacement.scope}" if replacement.scope else ""
        reason += f", within {outcome.error:.0e} of the stock code" if outcome else ""
        why_not = why_not or "no module of this model matches"
        entries.append((replacement.name, bool(matched), reason if matched else why_not))
    standing.forget_calls()
    notices = [_LEFT_OUT.format("; and without ".join(left_out))] if left_out else []
    return replace(plan, replacements=tuple(entries)), notices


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


def _configs(layers: list[Any]) -> list[Any]:
    configs = [vars(layer).get("config") for layer in layers]
    configs = [config for config in configs if isinstance(config, PretrainedConfig)]
    for config in configs:
        configs += (part for part in vars(config).values() if isinstance(part, PretrainedConfig))
    return configs


def _layers(model: torch.nn.Module) -> Iterator[Any]:
    for module in list(model.modules()):  # Transformers keeps marked functions as layers too.
        yield from (module, *getattr(module, "_kernel_funcs", {}).values())
