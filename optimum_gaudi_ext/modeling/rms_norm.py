"""The SDK's RMSNorm kernel, in the layers that Transformers marks as that."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import computes, forward_replacement, sample
from optimum_gaudi_ext.modeling.standing import runs
from optimum_gaudi_ext.runtime import card


def matches(layer: Any) -> bool:
    if getattr(layer, "kernel_layer_name", None) != "RMSNorm":
        return False
    stock, x, weight = type(layer).forward, sample(2, 8), sample(8)
    return len(inspect.signature(stock).parameters) == 2 and computes(
        torch.nn.functional.rms_norm(x, [8], weight, 0.5),
        lambda: stock(SimpleNamespace(weight=weight, variance_epsilon=0.5), x),
    )


def forward(self: Any, hidden_states: torch.Tensor) -> Any:
    weight = self.weight
    obstacle = None if weight.dtype in card.KERNEL_DTYPES else "the weights are in fp16"
    if hidden_states.device.type != "hpu" or not runs("fused_rms_norm", obstacle):
        return type(self).forward(self, hidden_states)
    # The kernel takes one dtype.
    return card.fused_rms_norm(hidden_states.to(weight.dtype), weight, self.variance_epsilon)


FUSED_RMS_NORM = forward_replacement("fused_rms_norm", matches, forward)
