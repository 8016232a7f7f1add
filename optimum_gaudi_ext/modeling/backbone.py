"""Compiles a model's backbone, for a trainer that calls that and applies the head itself."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from optimum_gaudi_ext.modeling import compiling
from optimum_gaudi_ext.modeling.introspection import stock_model
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime.attributes import swapped


def backbone_compiled(model: Any, plan: Plan, plugin: Any) -> AbstractContextManager[None]:
    """Not for good: `generate()` calls it too, and would compile each layer's cache."""
    inner = stock_model(model)
    if inner is None or not compiling.is_on(plan) or plugin.use_regional_compilation:
        return nullcontext()
    backbone = inner.base_model
    return swapped(backbone, "forward", torch.compile(backbone.forward, **plugin.to_kwargs()))
