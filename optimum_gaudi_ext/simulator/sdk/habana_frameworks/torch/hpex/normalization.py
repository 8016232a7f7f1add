from collections.abc import Iterable

import torch

from habana_frameworks.torch import _device
from habana_frameworks.torch._fused import fused_operator
from habana_frameworks.torch.core import mark_step

__all__ = ["FusedClipNorm", "FusedRMSNorm"]


def _clip_on_host(grads: list[torch.Tensor], max_norm: torch.Tensor) -> torch.Tensor:
    norm = torch.nn.utils.get_total_norm(grads).reshape(1)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0).squeeze()
    for grad in grads:
        grad.mul_(scale)
    return norm


_device.fused_operators.define("fused_clip_norm(Tensor(a!)[] grads, Tensor max_norm) -> Tensor")
_device.fused_operators.impl("fused_clip_norm", _clip_on_host, "CPU")
_device.fused_operators.impl("fused_clip_norm", lambda grads, _: grads[0].new_empty(1), "Meta")


class FusedClipNorm:
    def __init__(self, parameters: Iterable[torch.Tensor], max_norm: float) -> None:
        dtypes = [parameter.dtype for parameter in parameters] or [torch.float32]
        self._max_norm = torch.tensor([max_norm], dtype=dtypes[0]).to("hpu")

    def clip_norm(self, parameters: Iterable[torch.Tensor] | torch.Tensor) -> torch.Tensor:
        """Clip in place, and return the norm before clipping, with shape `(1,)`."""
        mark_step()
        if isinstance(parameters, torch.Tensor):
            parameters = [parameters]
        grads = [parameter.grad.data for parameter in parameters if parameter.grad is not None]
        if not grads:
            return torch.tensor(0.0)
        if any(grad.dtype != self._max_norm.dtype for grad in grads):
            raise RuntimeError(f"FusedClipNorm takes one dtype, here {self._max_norm.dtype}.")
        norm: torch.Tensor = _device.native.fused_clip_norm(grads, self._max_norm)
        mark_step()
        return norm


def _normalise(data: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    wide = data.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gamma).to(data.dtype)


_rms_norm = fused_operator("rms_norm", ["data", "gamma"], "float eps", _normalise)


class FusedRMSNorm:
    @staticmethod
    def apply(
        data_in: torch.Tensor,
        gamma: torch.Tensor,
        eps: float,
        use_stages: bool = True,
        bwd_mode: int = 0,
        fast_math: bool = False,
        /,
    ) -> torch.Tensor:
        return _rms_norm(data_in, gamma, eps)
