from typing import Any

import torch

from habana_frameworks.torch._fused import fused_operator
from habana_frameworks.torch.hpu import _switches

__all__ = ["CTCLoss", "FusedSDPA", "RotaryPosEmbeddingHelperV2"]


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    seed: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> torch.Tensor:
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    scores = q.float() @ k.float().transpose(-1, -2) * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        # What the real kernel makes of a fully masked row is unknown, so here it is NaN.
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    weights = scores.softmax(-1)
    if seed is not None:
        drawn = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
        weights = weights * (drawn >= dropout) / (1 - dropout)
    return (weights @ v.float()).to(q.dtype)


_attention = fused_operator(
    "sdpa",
    ["q", "k", "v"],
    "Tensor? mask, Tensor? seed, float dropout, bool causal, float scale",
    _attend,
    shape=lambda q, k, v, *_: (*q.shape[:-1], v.shape[-1]),
)


class _WithScores(torch.autograd.Function):
    """Unless it recomputes them, the kernel keeps its softmax's results for the backward pass."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, keys: int) -> torch.Tensor:
        ctx.save_for_backward(output.new_empty(*output.shape[:-1], keys))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class FusedSDPA:
    @staticmethod
    def apply(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: torch.Tensor | None = None,
        seq_padding_type: str = "left",
        /,
    ) -> torch.Tensor:
        if valid_seq_len is not None:
            raise NotImplementedError("The simulator's FusedSDPA takes no valid_seq_len.")
        training = q.requires_grad or k.requires_grad or v.requires_grad
        recompute = _switches.recompute_sdp if recompute_mode is None else recompute_mode
        softmax = softmax_mode.lower()
        masked = attn_mask is not None
        rules = {
            "hpu tensors": q.device.type == "hpu",
            "fp32 or bf16": q.dtype in (torch.float32, torch.bfloat16),
            "one dtype": q.dtype == k.dtype == v.dtype,
            "one batch size": q.shape[0] == k.shape[0] == v.shape[0],
            "one head size for queries and keys": q.shape[-1] == k.shape[-1],
            "a mask or is_causal in training, not both": not (training and masked and is_causal),
            "bf16 for the fast softmax": softmax != "fast" or q.dtype == torch.bfloat16,
            "is_causal to train with the fast softmax and recompute": (
                is_causal or not (training and recompute and softmax == "fast")
            ),
            "inference for the fp32 softmax": not (training and softmax == "fp32"),
        }
        if attn_mask is not None:
            rules["a 4-D mask per row"] = attn_mask.dim() == 4 and attn_mask.shape[0] == q.shape[0]
            rules["a mask of bool or q's dtype"] = attn_mask.dtype in (torch.bool, q.dtype)
            attn_mask = attn_mask.detach()
        for rule, kept in rules.items():
            if not kept:
                raise AssertionError(f"FusedSDPA needs {rule}.")
        seed = torch.randint(2**31 - 1, (), device=q.device) if dropout_p > 0 else None
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        output = _attention(q, k, v, attn_mask, seed, dropout_p, is_causal and not masked, scale)
        if training and not recompute:
            output = _WithScores.apply(output, k.shape[2])  # type: ignore[no-untyped-call]
        return output


def _rotate(
    p: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, position_ids: torch.Tensor
) -> torch.Tensor:
    cos, sin = (table.reshape(-1, table.shape[-1])[position_ids][:, None] for table in (cos, sin))
    first, second = p.chunk(2, dim=-1)
    return p * cos + torch.cat([-second, first], dim=-1) * sin


_rotation = fused_operator(
    "rope", ["p"], "Tensor cos, Tensor sin, Tensor position_ids", _rotate, is_linear=True
)


class RotaryPosEmbeddingHelperV2:
    @staticmethod
    def apply(
        p: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, position_ids: torch.Tensor, /
    ) -> torch.Tensor:
        if torch.float32 in (cos.dtype, sin.dtype):  # Any fp32 input makes the result fp32.
            p = p.float()
        return _rotation(p, cos, sin, position_ids)


_ctc = fused_operator(
    "ctc",
    ["log_probs"],
    "Tensor targets, Tensor frames, Tensor lengths, int blank, str reduction, bool zero_infinity",
    torch.nn.functional.ctc_loss,
    shape=lambda log_probs, *given: log_probs.shape[1:2] if given[4] == "none" else (),
)


class CTCLoss:
    @staticmethod
    def apply(
        log_probs: torch.Tensor,
        targets: torch.Tensor,
        input_lengths: torch.Tensor,
        target_lengths: torch.Tensor,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        /,
    ) -> torch.Tensor:
        if targets.dim() != 2:
            raise AssertionError("CTCLoss needs a row of targets for each input.")
        lengths = (input_lengths, target_lengths)
        return _ctc(log_probs, targets, *lengths, blank, reduction, zero_infinity)
