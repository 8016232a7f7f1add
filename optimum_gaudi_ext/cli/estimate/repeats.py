"""Spares a trace the layers that repeat one which it has seen, and holds their bytes instead.

Memory grows evenly along like layers, so it peaks in the first or the last of them. Those run.
"""

import weakref
from collections import defaultdict
from typing import Any

import torch

from optimum_gaudi_ext.cli.estimate.meter import Meter
from optimum_gaudi_ext.cli.estimate.weights import decoder_layers


def skip_repeated_layers(model: torch.nn.Module, meter: Meter) -> None:
    kinds = defaultdict(list)
    for layer in decoder_layers(model):
        kinds[_kind(layer)].append(layer)
    for layers in kinds.values():
        if len(layers) > 3:  # The first also makes what all of them share, such as masks.
            pattern = _Pattern(layers[1], meter)
            for layer in layers[2:-1]:
                pattern.stand_in_for(layer)


def _kind(layer: torch.nn.Module) -> tuple[Any, ...]:
    settings = (
        (type(part), name, value)
        for part in layer.modules()
        for name, value in vars(part).items()
        if isinstance(value, bool | str | None) and name != "custom_name"  # The SDK numbers them.
    )
    return (*settings, *((weight.shape, weight.requires_grad) for weight in layer.parameters()))


class _Pattern:
    """What one layer's forward pass computes, and keeps for the backward pass."""

    def __init__(self, layer: Any, meter: Meter) -> None:
        self.meter, self.flops, self.kept = meter, 0, 0
        self._input: Any = None
        self._more: list[None] | None = None
        own = layer.forward

        def forward(*given: Any, **options: Any) -> Any:
            before, flops = meter.others, meter.flops
            result = own(*given, **options)
            # A layer that returns more than its new input may be needed by others.
            new, *more = result if isinstance(result, tuple) else [result]
            is_plain = given and all(isinstance(x, torch.Tensor) for x in (given[0], new))
            is_plain = is_plain and all(x is None for x in more)
            if self._input is None and is_plain and given[0].shape == new.shape:
                self._more = more if isinstance(result, tuple) else None
                self.flops = meter.flops - flops
                self.kept = meter.others - before - new.untyped_storage().nbytes()
                self._input = weakref.ref(given[0].untyped_storage())
            return result

        layer.forward = forward

    def stand_in_for(self, layer: Any) -> None:
        own, weights = layer.forward, list(layer.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        share = sum(map(torch.numel, trained)) / sum(map(torch.numel, weights))

        def forward(*given: Any, **options: Any) -> Any:
            if self._input is None:
                return own(*given, **options)
            keeps_input = self._input() is not None
            new = _StandIn.apply(self, keeps_input, share, given[0], *trained)  # type: ignore[no-untyped-call]
            return new if self._more is None else (new, *self._more)

        layer.forward = forward


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pattern: _Pattern, keeps_input: bool, share: float, x: Any, *trained: Any
    ) -> Any:
        pattern.meter.flops += pattern.flops
        ctx.meter, ctx.flops, ctx.trained = pattern.meter, pattern.flops * (1 + share), trained
        kept = x.new_empty(max(pattern.kept, 0) * any(ctx.needs_input_grad), dtype=torch.uint8)
        ctx.save_for_backward(kept, x if keeps_input else None)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        _ = ctx.saved_tensors  # A recomputed layer runs again here.
        ctx.meter.flops += int(ctx.flops)
        return None, None, None, gradient, *map(torch.empty_like, ctx.trained)
