"""Readies a stock model for the planned device."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.training import attention


def stock_models(model: torch.nn.Module) -> list[Any]:
    """Outermost first. PEFT and users' own modules hold the Transformers model inside."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def stock_model(model: Any) -> Any:
    """The Transformers model that gets the batch as it is: `model` itself, or PEFT's base."""
    model = getattr(model, "_orig_mod", model)  # Below `torch.compile`.
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base if isinstance(base, PreTrainedModel) else None


@contextmanager
def on_trial(model: torch.nn.Module) -> Iterator[None]:
    """For forward passes that must not affect the run: no dropout, no gradients."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def trial_tolerance(model: torch.nn.Module | None, autocast: bool) -> float:
    """The relative error up to which two forward passes count as the same."""
    full_width = model is not None and all(
        weight.element_size() >= 4 for weight in model.parameters()
    )
    return 1e-4 if full_width and not autocast else 3e-2


def is_causal_language_model(model: Any) -> bool:
    name = type(model).__name__
    return name.endswith(("CausalLM", "LMHeadModel")) and not name.startswith(("XLNet", "XLM"))


def takes_attention_mask(model: torch.nn.Module) -> bool:
    inner = stock_model(model)
    forward = (getattr(model, "_orig_mod", model) if inner is None else inner).forward
    return "attention_mask" in inspect.signature(forward).parameters


def can_fuse_attention(model: torch.nn.Module, insisted: bool) -> bool | None:
    """Whether any part can: of a composite model, one may follow the interface and another not."""
    models = stock_models(model)
    return any(_can_fuse(inner, insisted) for inner in models) if models else None


def _can_fuse(model: Any, insisted: bool) -> bool:
    """Unless the user insists, a model that was loaded with other attention than sdpa keeps it."""
    follows_interface = model._supports_sdpa and model._can_set_attn_implementation()
    in_use = model.config._attn_implementation
    return bool(follows_interface and (insisted or in_use in ("sdpa", FUSED_ATTENTION)))


def set_attention(model: torch.nn.Module, name: str, insisted: bool) -> bool:
    """Returns whether the model now uses it."""
    attention.register()
    models = stock_models(model)
    for inner in models:
        if name != FUSED_ATTENTION:
            inner.set_attn_implementation(name)
        elif _can_fuse(inner, insisted):
            inner.set_attn_implementation({"": name})  # This part alone.
    return any(inner.config._attn_implementation == name for inner in models)


def turn_off_what_the_hpu_lacks(model: torch.nn.Module) -> None:
    """Two defaults of Transformers that fail there: Hub kernels, and experts on `grouped_mm`."""
    for inner in stock_models(model):
        if getattr(inner, "use_kernels", False):
            # Even turning them off is refused for a model that is on the HPU already.
            inner._kernels_device = torch.device("cpu")
            inner.set_use_kernels(False)
        if getattr(inner.config, "_experts_implementation", None) in ("auto", "grouped_mm"):
            inner.set_experts_implementation("eager")


class Ties:
    """Which parameters are one. A move to the HPU in lazy mode can part them.

    Unlike `tie_weights()`, this never ties what the checkpoint left apart.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        owners = defaultdict(list)
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                owners[weight].append((module, name))
        self._groups = [group for group in owners.values() if len(group) > 1]

    def restore(self) -> None:
        for (first_module, first_name), *others in self._groups:
            for module, name in others:
                setattr(module, name, getattr(first_module, first_name))
