"""Lets a model with frozen embeddings, as under LoRA, compile whole with gradient checkpointing.

Transformers and PEFT hook the embeddings to call `requires_grad_()`. That breaks the graph, unless
the tensor requires a gradient already.
"""

from contextlib import suppress
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.modeling.replacement import Replacement, forward_replacement, only_in

_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


def forward(self: Any, *positional: Any, **keywords: Any) -> Any:
    output = type(self).forward(self, *positional, **keywords)
    is_hooked = torch.compiler.is_compiling() and len(self._forward_hooks) > 0
    if not (is_hooked and isinstance(output, torch.Tensor)) or output.requires_grad:
        return output
    if output.device.type != "hpu":
        return output
    with torch.enable_grad():  # The hook runs in evaluation too.
        return _Tracked.apply(output, _ANCHOR)  # type: ignore[no-untyped-call]


def _embeddings(model: Any) -> list[Any]:
    with suppress(NotImplementedError):
        if isinstance(model, PreTrainedModel):
            return list(filter(_NEW_FORWARD.matches, [model.get_input_embeddings()]))
    return []


def _apply(model: Any) -> None:
    for layer in _embeddings(model):
        _NEW_FORWARD.apply(layer)


_NEW_FORWARD = forward_replacement("", lambda layer: isinstance(layer, torch.nn.Module), forward)
TRACKED_EMBEDDINGS = Replacement(
    "tracked_embeddings",
    lambda model: bool(_embeddings(model)),
    _apply,
    _NEW_FORWARD.undo,
    is_kernel=False,
    why_not=only_in("compile"),
)
