"""A mixture's experts with static shapes: no host read, and no token dropped.

The (token, expert) pairs are laid out in blocks of equal length, each for one expert. Every expert
has a block of its own, and as many spare blocks again always hold the rest, however uneven the
routing. So a step costs twice the arithmetic that is needed.
"""

from typing import Any

import torch
from torch.nn.functional import one_hot

from optimum_gaudi_ext.modeling.replacement import Replacement

STATIC_EXPERTS_NAME = "gaudi_static"


def static_experts(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """For Transformers' `ExpertsInterface`."""
    (tokens, width), k = hidden_states.shape, top_k_index.shape[-1]
    count = self.down_proj.shape[0]
    length = -(-tokens * k // count)
    # Under expert parallelism, a pair for another rank has a number past the last, and no weight.
    chosen = top_k_index.reshape(-1).clamp(max=count - 1)
    places, spare_owners = _lay_out(chosen, count, length)

    pairs = hidden_states.to(product_dtype(self.down_proj))[:, None].expand(-1, k, -1)
    rows = pairs.new_zeros(2 * count * length, width).index_copy(0, places, pairs.flatten(0, 1))
    blocks = rows.view(2 * count, length, width)
    if self.has_gate:
        blocks = self._apply_gate(_project(self, "gate_up_proj", blocks, spare_owners))
    else:
        blocks = self.act_fn(_project(self, "up_proj", blocks, spare_owners))
    blocks = blocks.view(2 * count, length, -1)
    results = _project(self, "down_proj", blocks, spare_owners)[places]
    if getattr(self, "has_post_expert_norm", False):
        results = self._apply_post_expert_norm(results, chosen)
    weighted: torch.Tensor = results.view(tokens, k, -1) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def product_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _lay_out(chosen: torch.Tensor, count: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's row among the blocks, and the expert of each spare block."""
    so_far = one_hot(chosen, count).cumsum(0, dtype=torch.int32)
    rank = so_far.gather(1, chosen[:, None])[:, 0] - 1  # Among the pairs of its expert.
    spares = (so_far[-1] - 1).clamp(min=0) // length
    ends = spares.cumsum(0, dtype=torch.int32)
    in_a_spare = (count - 1 + (ends - spares)[chosen]) * length + rank
    places = torch.where(rank < length, chosen * length + rank, in_a_spare)
    numbers = torch.arange(count, device=chosen.device)
    return places, (numbers[:, None] >= ends).sum(1).clamp(max=count - 1)


def _project(layer: Any, name: str, blocks: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    weight = getattr(layer, name).to(product_dtype(layer.down_proj))
    weight = weight if layer.is_transposed else weight.mT
    result: torch.Tensor = _BlockProduct.apply(blocks.to(weight.dtype), weight, owners)  # type: ignore[no-untyped-call]
    if layer.has_bias:
        bias = getattr(layer, f"{name}_bias").to(result.dtype)
        result = result + torch.cat([bias, bias[owners]])[:, None]
    return result.flatten(0, 1)


def _product(blocks: torch.Tensor, weight: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    own, spare = blocks.chunk(2)
    return torch.cat([torch.bmm(own, weight), torch.bmm(spare, weight.index_select(0, owners))])


class _BlockProduct(torch.autograd.Function):
    """Autograd would keep the spare blocks' copy of the weights, in every layer at once."""

    @staticmethod
    def forward(ctx: Any, blocks: Any, weight: Any, owners: Any) -> torch.Tensor:
        ctx.save_for_backward(blocks if ctx.needs_input_grad[1] else None, weight, owners)
        return _product(blocks, weight, owners)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, Any, None]:
        blocks, weight, owners = ctx.saved_tensors
        of_blocks = _product(gradient, weight.mT, owners) if ctx.needs_input_grad[0] else None
        if blocks is None:
            return of_blocks, None, None
        own, spare = map(torch.bmm, blocks.mT.chunk(2), gradient.chunk(2))
        return of_blocks, own.index_put_((owners,), spare, accumulate=True), None


def _matches(layer: Any) -> bool:
    """Experts that were loaded with another implementation keep it, and so do quantized ones."""
    in_use = getattr(getattr(layer, "config", None), "_experts_implementation", None)
    weight = getattr(layer, "down_proj", None)
    return (
        in_use in ("auto", "grouped_mm", STATIC_EXPERTS_NAME)
        and hasattr(layer, "is_transposed")
        and isinstance(weight, torch.Tensor)
        and weight.element_size() > 1
    )


def _apply(layer: Any) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(STATIC_EXPERTS_NAME, static_experts)
    layer.config._experts_implementation_internal = STATIC_EXPERTS_NAME  # 5.3's setter refuses it.


def _undo(layer: Any) -> None:
    if uses_static_experts(layer):
        layer.config._experts_implementation_internal = "eager"


def uses_static_experts(layer: Any) -> bool:
    return _matches(layer) and layer.config._experts_implementation == STATIC_EXPERTS_NAME


STATIC_EXPERTS = Replacement("static_experts", _matches, _apply, _undo, is_kernel=False)
