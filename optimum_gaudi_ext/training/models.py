"""Readies a stock model for the planned device."""

from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.planning.plan import Plan


def ready_model(model: torch.nn.Module, arguments: Any, plan: Plan) -> list[str]:
    """Returns a notice for each flag that this model can't follow."""
    # PEFT and users' own modules hold the Transformers model somewhere inside.
    stock_models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if plan.device == "hpu":
        for stock_model in stock_models:
            _turn_off_hub_kernels(stock_model)

    attention = arguments.attn_implementation
    if attention in (None, "gaudi_fused_sdpa"):
        return []
    for stock_model in stock_models:
        stock_model.set_attn_implementation(attention)
    if stock_models and stock_models[0].config._attn_implementation == attention:
        return []
    return [
        f"--attn_implementation {attention} has no effect: {type(model).__name__} can't change its "
        "attention once it is built. Pass attn_implementation to from_pretrained() instead."
    ]


def _turn_off_hub_kernels(model: Any) -> None:
    """`from_pretrained` turns them on, and they refuse the HPU at the next `model.train()`."""
    if getattr(model, "use_kernels", False):
        # Even turning them off is refused for a model that is on the HPU already.
        model._kernels_device = torch.device("cpu")
        model.set_use_kernels(False)
