"""Routers that choose their experts first, and take the softmax of those alone.

That equals a softmax of all, scaled so that the chosen sum to 1, in ten operators fewer.
"""

import copy
from typing import Any

import torch

from optimum_gaudi_ext.modeling.replacement import computes, forward_replacement, sample

_WIDTH = 8


def forward(self: Any, hidden_states: torch.Tensor) -> Any:
    logits = torch.nn.functional.linear(hidden_states.reshape(-1, self.hidden_dim), self.weight)
    best, chosen = logits.float().topk(self.top_k, dim=-1)
    shares = best.softmax(-1)
    return logits, shares.to(logits.dtype) if self._gaudi_rounds_shares else shares, chosen


def matches(layer: Any) -> bool:
    """One of Transformers' own, that has a weight and nothing else, and gives what ours would."""
    is_stock = type(layer).__module__.startswith("transformers.models.")
    if not (is_stock and {"top_k", "hidden_dim", "num_experts"} <= vars(layer).keys()):
        return False
    if list(layer._parameters) != ["weight"] or layer._buffers or layer._modules:
        return False
    stock, x, weight = type(layer).forward, sample(6, _WIDTH), sample(layer.num_experts, _WIDTH)
    small = copy.copy(layer)  # The layer's weight may be sharded, or not loaded yet.
    small.hidden_dim, small.training, small._gaudi_rounds_shares = _WIDTH, True, False
    small._parameters = {"weight": weight}
    with torch.random.fork_rng([]):
        if not computes(torch.cat(forward(small, x), 1), lambda: torch.cat(stock(small, x), 1)):
            return False
    small._parameters = {"weight": weight.bfloat16()}
    logits, shares, _ = stock(small, x.bfloat16())
    layer._gaudi_rounds_shares = shares.dtype == torch.bfloat16
    return bool(logits.dtype == torch.bfloat16)


SHORT_ROUTERS = forward_replacement("short_routers", matches, forward, is_kernel=False)
