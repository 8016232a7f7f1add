"""fp8 with Accelerate's support for Intel's Transformer Engine, applied one layer at a time.

Left to `prepare()`, its conversion unties and unfreezes weights, stops at the first layer of an
odd size and fails on LayerNorm, and its autocast misses the layers that checkpointing recomputes.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import (
    TERecipeKwargs,
    apply_fp8_autowrap,
    convert_model,
    has_transformer_engine_layers,
    is_transformer_engine_available,
)

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.training.models import stock_models

_OPTIMUM_HABANAS_RECIPE = {"fp8_format": "HYBRID", "interval": 16, "reduce_amax": False}
_VARIABLES = {"interval": "INTERVAL", "amax_history_len": "AMAX_HISTORY_LEN"}


def convert_linear_layers(model: torch.nn.Module) -> None:
    if not is_transformer_engine_available():
        raise GaudiError(
            "--fp8 needs intel-transformer-engine, which comes with Intel's image and is not "
            "installed here. Use that image, or --bf16 instead."
        )
    heads = [inner.get_output_embeddings() for inner in stock_models(model)]
    for name, layer in list(model.named_modules()):
        if name and type(layer) is torch.nn.Linear and layer not in heads and "lora_" not in name:
            model.set_submodule(name, _converted(layer))
    if not has_transformer_engine_layers(model):
        raise GaudiError(
            "--fp8 needs torch.nn.Linear layers whose sizes 16 divides, and "
            f"{type(model).__name__} has none besides its head. Use --bf16 instead."
        )


def _converted(layer: torch.nn.Linear) -> torch.nn.Module:
    holder = torch.nn.Sequential(layer)
    with torch.no_grad():
        convert_model(holder)
    # The same objects, so that ties, freezing and the user's own optimizer still hold.
    holder[0].weight = layer.weight
    if layer.bias is not None:
        holder[0].bias = layer.bias
    return holder[0]


class _Call(torch.nn.Module):
    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


@dataclass
class Recipe(TERecipeKwargs):  # type: ignore[misc]
    """Accelerate passes on only what differs from its own defaults, and Intel's are others."""

    def to_kwargs(self) -> dict[str, Any]:
        exported = {
            name: getattr(self, name)
            for name, variable in _VARIABLES.items()
            if f"ACCELERATE_FP8_{variable}" in os.environ
        }
        return {**_OPTIMUM_HABANAS_RECIPE, **exported, **super().to_kwargs()}


def fp8_runner() -> torch.nn.Module:
    """Call it with a function to run that under fp8 autocast; in `eval()`, as the recipe says."""
    runner: torch.nn.Module = apply_fp8_autowrap(_Call(), Recipe())
    return runner


def mark_recomputed_layers(model: torch.nn.Module) -> None:
    """Or each would advance its scales twice a step, and be recomputed with other scales."""
    for module in model.modules():
        checkpoint = vars(module).get("_gradient_checkpointing_func")
        if checkpoint and getattr(checkpoint, "func", None) is not _checkpoint:
            vars(module)["_gradient_checkpointing_func"] = partial(_checkpoint, checkpoint)


def _checkpoint(checkpoint: Any, layer: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    """The engine knows the first pass by its lack of gradients, so it needs the reentrant kind."""

    def run(_: torch.Tensor, *inputs: Any) -> Any:
        with card.fp8_activation_checkpointing():
            return layer(*inputs, **keywords)

    # That kind gives the weights no gradient unless an input needs one.
    return checkpoint(run, torch.empty(0, requires_grad=True), *inputs, use_reentrant=True)
