import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from habana_frameworks.torch import _device
from habana_frameworks.torch.core import mark_step

__all__ = ["FusedAdamW"]


def _update_on_host(
    weights: list[torch.Tensor],
    grads: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    betas: list[float],
    eps: float,
    step_size: float,
    decay: float,
) -> None:
    for weight, grad, mean, square in zip(weights, grads, means, squares, strict=True):
        mean.mul_(betas[0]).add_(grad, alpha=1 - betas[0])
        square.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
        # Unlike torch's AdamW, epsilon meets the square root before its bias correction.
        weight.mul_(decay).addcdiv_(mean, square.sqrt().add_(eps), value=-step_size)


_device.fused_operators.define(
    "fused_adamw(Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "float[] betas, float eps, float step_size, float decay) -> ()"
)
_device.fused_operators.impl("fused_adamw", _update_on_host, "CPU")


class FusedAdamW(torch.optim.Optimizer):
    """Counts steps in each parameter group. `state[p]["step"]` stays 0."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        moments_dtype: torch.dtype | None = None,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Out of range: lr={lr}, betas={betas}, eps={eps}.")
        if moments_dtype not in (None, torch.float32, torch.bfloat16):
            raise NotImplementedError(f"The simulator has no {moments_dtype} moments.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": bias_correction})
        self.moments_dtype = moments_dtype

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            mark_step()
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(group, weights)
        mark_step()
        return loss

    def _update(self, group: dict[str, Any], weights: list[Any]) -> None:
        for weight in weights:
            if weight.device.type != "hpu":
                raise RuntimeError(f"FusedAdamW needs hpu parameters, not {weight.device} ones.")
            if not self.state[weight]:
                zeros = torch.zeros(weight.shape, dtype=self.moments_dtype or weight.dtype)
                self.state[weight].update(
                    step=0, exp_avg=zeros.to(weight.device), exp_avg_sq=zeros.to(weight.device)
                )
        step = group["step"] = group.get("step", 0) + 1
        step_size = group["lr"]
        if group.get("bias_correction", True):
            step_size *= math.sqrt(1 - group["betas"][1] ** step) / (1 - group["betas"][0] ** step)
        _device.native.fused_adamw(
            [weight.data for weight in weights],
            [weight.grad.data for weight in weights],
            [self.state[weight]["exp_avg"] for weight in weights],
            [self.state[weight]["exp_avg_sq"] for weight in weights],
            group["betas"],
            group["eps"],
            # The SDK rounds this to the first parameter's dtype, for the whole group.
            torch.tensor(step_size, dtype=weights[0].dtype).item(),
            1 - group["lr"] * group["weight_decay"],
        )
