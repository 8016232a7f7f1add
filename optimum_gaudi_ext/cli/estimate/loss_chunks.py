"""Spares a trace the chunks of the loss that repeat its first two, which can be thousands.

Those two come last in the backward pass, beside the gradients of all the others. So it peaks there.
"""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from optimum_gaudi_ext.cli.estimate.meter import Meter
from optimum_gaudi_ext.modeling import chunked_loss
from optimum_gaudi_ext.runtime.attributes import swapped


def repeated_chunks_skipped(model: Any, meter: Meter) -> AbstractContextManager[Any]:
    ran: Any = weakref.WeakKeyDictionary()  # By loss: a token's arithmetic in each chunk.

    def run(function: Any, hidden: torch.Tensor, *given: Any, **options: Any) -> Any:
        if len(flops := ran.setdefault(function, [])) < 2:
            before, result = meter.flops, checkpoint(function, hidden, *given, **options)
            flops.append((meter.flops - before) // len(hidden))
            return result
        # The backward pass has the product again, and one for each gradient.
        products = 2 + model.get_output_embeddings().weight.requires_grad
        return _StandIn.apply(meter, flops[0] * len(hidden), products, hidden)  # type: ignore[no-untyped-call]

    return swapped(chunked_loss, "checkpoint", run)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meter: Meter, flops: int, products: int, hidden: Any) -> Any:
        meter.flops += flops
        ctx.meter, ctx.flops, ctx.like = meter, flops * products, (hidden.shape, hidden.dtype)
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        ctx.meter.flops += ctx.flops
        return None, None, None, gradient.new_empty(ctx.like[0], dtype=ctx.like[1])
