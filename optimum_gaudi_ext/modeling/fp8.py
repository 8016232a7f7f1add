"""fp8 with Accelerate's support for Intel's Transformer Engine, applied one layer at a time.

Left to `prepare()`, its conversion unties and unfreezes weights, stops at the first layer of an
odd size and fails on LayerNorm, and its autocast misses the layers that checkpointing recomputes.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import (
    TERecipeKwargs,
    convert_model,
    has_transformer_engine_layers,
    is_transformer_engine_available,
)

from optimum_gaudi_ext.modeling.introspection import stock_models
from optimum_gaudi_ext.modeling.recomputation import checkpoint_by, checkpointed_layers
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import card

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


class Fp8Autocast:
    """Call it for a context manager. In evaluation fp8 is off, unless the recipe says otherwise."""

    def __init__(self) -> None:
        settings = Recipe().to_kwargs()
        self._in_evaluation = settings.pop("use_autocast_during_eval", False)
        self._recipe = card.fp8_recipe(**settings)

    def __call__(self, training: bool) -> AbstractContextManager[None]:
        return card.fp8_autocast(training or self._in_evaluation, self._recipe)


def mark_recomputed_layers(model: torch.nn.Module) -> None:
    """Or each would advance its scales twice a step, and be recomputed with other scales."""
    for layer, checkpoint in checkpointed_layers(model):
        if getattr(checkpoint, "func", None) is not _checkpoint:
            checkpoint_by(layer, partial(_checkpoint, checkpoint))


def _checkpoint(checkpoint: Any, layer: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    """The engine knows the first pass by its lack of gradients, so it needs the reentrant kind."""

    def run(_: torch.Tensor, *inputs: Any) -> Any:
        with card.fp8_activation_checkpointing():
            return layer(*inputs, **keywords)

    # That kind gives the weights no gradient unless an input needs one.
    return checkpoint(run, torch.empty(0, requires_grad=True), *inputs, use_reentrant=True)
