"""The SDK's `mixture_of_experts` operator, for plainly gated experts with no bias.

It is a kernel only in lazy mode and in a compiled graph. Elsewhere it runs every expert on every
token, so such a call takes the static form.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from optimum_gaudi_ext.modeling.experts import product_dtype, uses_static_experts
from optimum_gaudi_ext.modeling.replacement import (
    Example,
    computes,
    forward_replacement,
    only_in,
    sample,
    samples,
)
from optimum_gaudi_ext.modeling.standing import runs
from optimum_gaudi_ext.runtime import card, sdk

_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "relu": functional.relu,
}
_EXPERTS_PER_CALL = 64  # The most that release 1.20 takes.


def _activation(layer: Any) -> str | None:
    x = 9 * sample(2, 8)  # Large, since some gates clamp.
    gate, up = x.chunk(2, dim=-1)
    for name, function in _ACTIVATIONS.items():
        if computes(function(gate) * up, lambda: layer._apply_gate(x)):
            return name
    return None


def matches(layer: Any) -> bool:
    if not (uses_static_experts(layer) and layer.has_gate and card.trains_fused_experts()):
        return False
    other = layer.has_bias or layer.is_transposed or getattr(layer, "has_post_expert_norm", False)
    layer._gaudi_activation = None if other else _activation(layer)
    return layer._gaudi_activation is not None and not getattr(layer, "_is_expert_parallel", False)


def forward(self: Any, hidden_states: torch.Tensor, top_k_index: Any, top_k_weights: Any) -> Any:
    obstacle = "the experts are in fp16" if product_dtype(self.down_proj) == torch.float16 else None
    fits = hidden_states.device.type == "hpu" and runs("fused_experts", obstacle)
    if not (fits and (torch.compiler.is_compiling() or sdk.loaded_mode() == "lazy")):
        return type(self).forward(self, hidden_states, top_k_index, top_k_weights)
    weights = (self.gate_up_proj, self.down_proj)
    return _fused(self._gaudi_activation, top_k_index, hidden_states, top_k_weights, *weights)


def _fused(activation: str, chosen: Any, x: Any, shares: Any, gate_up: Any, down: Any) -> Any:
    dtype, parts = product_dtype(down), []  # Autocast does not reach the operator.
    inputs = (x.to(dtype), chosen.to(x.device), shares.to(dtype))
    ups, downs = gate_up.to(dtype).unbind(), down.to(dtype).unbind()
    for first in range(0, len(ups), _EXPERTS_PER_CALL):
        end = min(first + _EXPERTS_PER_CALL, len(ups))
        weights = (list(ups[first:end]), list(downs[first:end]))
        parts.append(card.fused_experts(*inputs, *weights, True, activation, first, end - 1))
    return sum(parts[1:], parts[0]).to(x.dtype)


def _formula(activation: str, chosen: Any, x: Any, shares: Any, gate_up: Any, down: Any) -> Any:
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, dim=-1)
    return torch.einsum(
        "tki,tkhi,tk->th", _ACTIVATIONS[activation](gate) * up, down[chosen], shares
    )


def examples(layer: Any) -> Iterator[Example]:
    count, activation = layer.num_experts, layer._gaudi_activation
    chosen = sample(48, count).topk(min(2, count)).indices
    yield Example(
        f"{count} experts, {activation}",
        functools.partial(_formula, activation, chosen),
        functools.partial(_fused, activation, chosen),
        lambda: samples((48, 64), chosen.shape, (count, 64, 64), (count, 64, 32), scale=0.25),
    )


FUSED_EXPERTS = forward_replacement(
    "fused_experts", matches, forward, examples=examples, why_not=only_in("lazy", "compile")
)
