"""fp8 with Accelerate's support for Intel's Transformer Engine, applied one layer at a time.

Left to `prepare()`, its conversion unties and unfreezes weights, stops at the first layer of an
odd size and fails on LayerNorm, and its autocast misses the layers that checkpointing recomputes.
"""

from collections.abc import Callable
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
from optimum_gaudi_ext.training.models import stock_models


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


def fp8_runner() -> torch.nn.Module:
    """Call it with a function to run that under fp8 autocast; in `eval()`, as the recipe says."""
    runner: torch.nn.Module = apply_fp8_autowrap(_Call(), TERecipeKwargs())
    return runner
