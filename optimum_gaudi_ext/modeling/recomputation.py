"""The function through which Transformers checkpoints a layer, for those who must wrap it."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from optimum_gaudi_ext.modeling.walks import modules_of
from optimum_gaudi_ext.planning.messages import GaudiError

_FUNCTION = "_gradient_checkpointing_func"


def checkpointed_layers(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each with its function."""
    for layer in modules_of(model):
        if not vars(layer).get("gradient_checkpointing"):
            continue
        if function := vars(layer).get(_FUNCTION):
            yield layer, function
        elif isinstance(layer, GradientCheckpointingLayer):
            raise GaudiError(
                f"A checkpointed layer has no {_FUNCTION} in Transformers "
                f"{transformers.__version__}, and this run's gradients rest on it. Upgrade "
                "optimum-gaudi-ext, or drop gradient checkpointing."
            )


def checkpoint_by(layer: torch.nn.Module, function: Any) -> None:
    vars(layer)[_FUNCTION] = function


def settings_of(function: Any) -> dict[str, Any]:
    """Such as `use_reentrant`."""
    return getattr(function, "keywords", {})
