"""The loss by which a mixture of experts balances its routers."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch

from optimum_gaudi_ext.modeling.introspection import outermost_stock_model
from optimum_gaudi_ext.modeling.recomputation import checkpoint_by, checkpointed_layers, settings_of
from optimum_gaudi_ext.planning.messages import GaudiError

# A part of a model's output -> the names that its weight in the loss goes by.
_PARTS = {
    "aux_loss": ("router_aux_loss_coef", "aux_loss_coef"),
    **{f"{half}_aux_loss": ("router_aux_loss_coef",) for half in ("encoder", "decoder")},
    **{f"{half}_z_loss": ("router_z_loss_coef",) for half in ("encoder", "decoder")},
}
_configs: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def _text_config(inner: Any) -> Any:
    """Each step asks, and Transformers is slow to find it."""
    known = _configs.get(inner)
    if known is None or known[0] is not inner.config:
        known = _configs[inner] = (inner.config, inner.config.get_text_config())
    return known[1]


def coefficients(model: Any) -> dict[str, float]:
    """The parts of the model's output that its loss includes, and their weights there."""
    inner = outermost_stock_model(model)
    owners = [] if inner is None else [vars(_text_config(inner)), vars(inner)]
    return {
        part: owner[name]
        for part, names in _PARTS.items()
        for owner in owners
        for name in names
        if owner.get(name) is not None
    }


def is_balanced(model: Any, switch: bool | None = None) -> bool:
    """Whether that loss is on: by a trainer's own `switch`, or else by the model's config."""
    if switch is not None:
        return switch
    inner = outermost_stock_model(model)
    config = None if inner is None else _text_config(inner)
    return bool(getattr(config, "output_router_logits", None) and any(coefficients(model).values()))


def keep_gradient(model: torch.nn.Module, fp8: bool) -> None:
    """A reentrant checkpoint's first pass has no gradients, and the loss is taken from that."""
    for layer, recompute in checkpointed_layers(model):
        if not fp8 and settings_of(recompute).get("use_reentrant") is False:
            return
        if fp8:  # It needs that kind.
            raise GaudiError(
                "With --fp8, this gradient checkpointing is reentrant, "
                "which gives a router's loss no gradient. Drop it, or set router_aux_loss_coef=0."
            )
        checkpoint_by(layer, functools.partial(recompute, use_reentrant=False))
