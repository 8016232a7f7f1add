"""A mixture's experts with static shapes: no host read, and no token dropped.

The (token, expert) pairs are laid out in blocks of equal length, each for one expert. Every expert
has a block of its own, and as many spare blocks again always hold the rest, however uneven the
routing. So a pass costs twice the arithmetic that is needed. To hold less than a loop over the
experts would, the blocks run a few at a time, and again in the backward pass.
"""

import functools
from typing import Any

import torch
from torch.nn.functional import one_hot
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.modeling import pickling
from optimum_gaudi_ext.modeling.replacement import Replacement

STATIC_EXPERTS_NAME = "gaudi_static"
STOCK_DEFAULTS = ("auto", "grouped_mm")  # The newer first.
_MOST_SLICES = 8  # Of the own blocks, and of the spare ones.


def static_experts(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    count, k = self.down_proj.shape[0], top_k_index.shape[-1]
    pairs = top_k_index.numel()
    length = -(-pairs // count)
    # Under expert parallelism, a pair for another rank has a number past the last, and no weight.
    places, spare_owners = _lay_out(top_k_index.reshape(-1).clamp(max=count - 1), count, length)
    # An empty place has no share, and reads some token only to drop it.
    numbers = torch.arange(2 * count * length, device=places.device)
    tokens = (numbers % len(hidden_states)).index_put((places,), numbers[:pairs] // k)
    shares = top_k_weights.new_zeros(len(numbers)).index_put((places,), top_k_weights.flatten())
    is_filled = torch.zeros_like(numbers).index_put((places,), numbers.new_ones(())) > 0
    layout = [x.view(2 * count, length) for x in (tokens, shares, is_filled)]

    # Read here, since PEFT adapts them only for the length of this call.
    names = ("gate_up_proj" if self.has_gate else "up_proj", "down_proj")
    weights = [getattr(self, name) for name in names]
    weights += [getattr(self, f"{name}_bias") if self.has_bias else None for name in names]
    total, step = torch.zeros_like(hidden_states), _blocks_at_once(self, pairs, hidden_states)
    for start in (0, count):
        for first in range(0, count, step):
            end = min(first + step, count)
            owners = spare_owners[first:end] if start else None
            its_tokens, *rest = (x[start + first : start + end] for x in layout)
            run = functools.partial(_run_blocks, self, first, end)
            given = (owners, hidden_states, its_tokens, *rest, *weights)
            results = checkpoint(run, *given, use_reentrant=False, preserve_rng_state=False)
            total = total.index_put((its_tokens,), results, accumulate=True)
    return total


def _blocks_at_once(layer: Any, pairs: int, hidden_states: torch.Tensor) -> int:
    """As many as take less than what the loop over the experts keeps for its backward pass."""
    count, width = layer.down_proj.shape[0], hidden_states.shape[-1]
    inner = layer.down_proj.numel() // (count * width)
    kept_by_the_loop = pairs * (2 * width + 3 * inner)
    # With their gradients, and with a spare block's copy of its weights.
    in_a_block = -(-pairs // count) * (6 * width + 8 * inner) + 3 * width * inner
    most_slices = _MOST_SLICES if torch.is_grad_enabled() else 2  # Generation counts operators.
    fitting: int = max(kept_by_the_loop // in_a_block, -(-count // most_slices))
    return fitting


def _run_blocks(
    layer: Any,
    first: int,
    end: int,
    owners: torch.Tensor | None,
    hidden_states: torch.Tensor,
    tokens: torch.Tensor,
    shares: torch.Tensor,
    is_filled: torch.Tensor,
    *weights: Any,
) -> torch.Tensor:
    """The weighted results of spare blocks, or with no `owners`, of these experts' own."""
    (up, down, up_bias, down_bias), dtype = weights, product_dtype(weights[1])

    def of_the_blocks(weight: torch.Tensor) -> torch.Tensor:
        return (weight[first:end] if owners is None else weight[owners]).to(dtype)

    def project(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        x, weight = x.to(dtype).view(*tokens.shape, -1), of_the_blocks(weight)
        result = torch.bmm(x, weight if layer.is_transposed else weight.mT)
        return (result if bias is None else result + of_the_blocks(bias)[:, None]).flatten(0, 1)

    x = project(torch.where(is_filled[..., None], hidden_states[tokens].to(dtype), 0), up, up_bias)
    x = project(layer._apply_gate(x) if layer.has_gate else layer.act_fn(x), down, down_bias)
    if getattr(layer, "has_post_expert_norm", False):
        experts = torch.arange(first, end, device=x.device) if owners is None else owners
        x = layer._apply_post_expert_norm(x, experts[:, None].expand_as(tokens).flatten())
    return (x.view(*tokens.shape, -1) * shares[..., None]).to(hidden_states.dtype)


def product_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _lay_out(chosen: torch.Tensor, count: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's place among the blocks, and the expert of each spare block."""
    so_far = one_hot(chosen, count).cumsum(0, dtype=torch.int32)
    rank = so_far.gather(1, chosen[:, None])[:, 0] - 1  # Among the pairs of its expert.
    spares = (so_far[-1] - 1).clamp(min=0) // length
    ends = spares.cumsum(0, dtype=torch.int32)
    in_a_spare = (count - 1 + (ends - spares)[chosen]) * length + rank
    places = torch.where(rank < length, chosen * length + rank, in_a_spare)
    numbers = torch.arange(count, device=chosen.device)
    return places, (numbers[:, None] >= ends).sum(1).clamp(max=count - 1)


def _matches(layer: Any) -> bool:
    """Experts that were loaded with another implementation keep it, and so do quantized ones."""
    in_use = getattr(getattr(layer, "config", None), "_experts_implementation", None)
    weight = getattr(layer, "down_proj", None)
    return (
        in_use in (*STOCK_DEFAULTS, STATIC_EXPERTS_NAME)
        and hasattr(layer, "is_transposed")
        and isinstance(weight, torch.Tensor)
        and weight.element_size() > 1
    )


@functools.cache
def _register() -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    default = next(name for name in STOCK_DEFAULTS if name in ALL_EXPERTS_FUNCTIONS)
    stock, check = (
        ALL_EXPERTS_FUNCTIONS[default],
        PreTrainedModel.get_correct_experts_implementation,
    )

    def run(layer: Any, hidden_states: torch.Tensor, *routing: Any, **named: Any) -> Any:
        form = static_experts if hidden_states.device.type == "hpu" else stock
        return form(layer, hidden_states, *routing, **named)

    def accept(model: Any, name: str | None) -> str:
        return STATIC_EXPERTS_NAME if name == STATIC_EXPERTS_NAME else check(model, name)

    ALL_EXPERTS_FUNCTIONS.register(STATIC_EXPERTS_NAME, run)
    pickling.stock_names[STATIC_EXPERTS_NAME] = default
    if default == "grouped_mm":  # These releases build no model from a config that names ours.
        PreTrainedModel.get_correct_experts_implementation = accept  # type: ignore[method-assign, assignment]


def _apply(layer: Any) -> None:
    _register()
    layer.config._experts_implementation_internal = STATIC_EXPERTS_NAME


def _undo(layer: Any) -> None:
    if uses_static_experts(layer):
        layer.config._experts_implementation_internal = "eager"


def uses_static_experts(layer: Any) -> bool:
    return _matches(layer) and layer.config._experts_implementation == STATIC_EXPERTS_NAME


STATIC_EXPERTS = Replacement("static_experts", _matches, _apply, _undo, is_kernel=False)
