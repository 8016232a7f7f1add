"""Two defaults of Transformers that fail on the HPU."""

from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.modeling.experts import STOCK_DEFAULTS
from optimum_gaudi_ext.modeling.replacement import Replacement


def _uses_hub_kernels(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and getattr(model, "use_kernels", False)


def _turn_hub_kernels_off(model: Any) -> None:
    # Even that is refused for a model that is on the HPU already.
    model._kernels_device = torch.device("cpu")
    model.set_use_kernels(False)


def _uses_grouped_mm(model: Any) -> bool:
    config = model.config if isinstance(model, PreTrainedModel) else None
    return getattr(config, "_experts_implementation", None) in STOCK_DEFAULTS


NO_HUB_KERNELS = Replacement(
    "no_hub_kernels", _uses_hub_kernels, _turn_hub_kernels_off, is_kernel=False
)
EAGER_EXPERTS = Replacement(
    "eager_experts",
    _uses_grouped_mm,
    lambda model: model.set_experts_implementation("eager"),
    is_kernel=False,
)
