"""The SDK's fused AdamW and fused clipping, fitted to the Trainer."""

from typing import Any

import torch

from optimum_gaudi_ext.runtime import sdk


def fused_adamw(arguments: Any) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class and its keywords. Weight decay comes with the Trainer's parameter groups."""
    betas = (arguments.adam_beta1, arguments.adam_beta2)
    keywords = {"lr": arguments.learning_rate, "betas": betas, "eps": arguments.adam_epsilon}
    return sdk.fused_adamw_class(), keywords


def split_groups_by_dtype(optimizer: torch.optim.Optimizer) -> None:
    """The kernel takes one dtype per group, and an empty group can crash it."""
    optimizer.param_groups[:] = [
        {**group, "params": [weight for weight in group["params"] if weight.dtype == dtype]}
        for group in optimizer.param_groups
        for dtype in dict.fromkeys(weight.dtype for weight in group["params"])
    ]


class FusedClipping:
    def __init__(self) -> None:
        self._kernel: Any = None
        self._made_for: tuple[float, torch.dtype] | None = None

    def clip(self, model: torch.nn.Module, max_norm: float) -> torch.Tensor | None:
        """Return the norm before clipping, or None if the kernel can't take these gradients."""
        weights = [weight for weight in model.parameters() if weight.grad is not None]
        sharded = any(hasattr(weight, "device_mesh") for weight in weights)
        if sharded or len({weight.dtype for weight in weights}) != 1:
            return None
        # The kernel keeps the limit on the card, in the gradients' dtype.
        if self._made_for != (max_norm, weights[0].dtype):
            self._made_for = (max_norm, weights[0].dtype)
            self._kernel = sdk.fused_clip_norm(weights, max_norm)
        norm: torch.Tensor = self._kernel.clip_norm(weights)
        return norm.reshape(())
