"""Ulysses sequence parallelism: each rank holds a slice of the sequence, but attends to it all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

_IGNORED_LABEL = -100
_HEADS, _SEQUENCE = 1, 2


@dataclass(frozen=True)
class WholeSequence:
    """What attention must know of the sequence that this rank's inputs were cut from."""

    group: dist.ProcessGroup
    length: int
    padding_mask: torch.Tensor | None
    # For packed rows: which of a row's sequences each token belongs to.
    segments: torch.Tensor | None


def slice_batch(
    batch: Mapping[str, Any], group: dist.ProcessGroup
) -> tuple[dict[str, Any], WholeSequence]:
    tokens, mask, positions = (
        batch.get(k) for k in ("input_ids", "attention_mask", "position_ids")
    )
    assert tokens is not None
    rows, length = tokens.shape
    part = math.ceil(length / group.size())
    extra, start = part * group.size() - length, part * group.rank()

    def mine(tensor: torch.Tensor, filler: int = 0) -> torch.Tensor:
        return pad(tensor, (0, extra), value=filler)[:, start : start + part].contiguous()

    segments = None
    if positions is None:
        positions = torch.arange(length, device=tokens.device)[None]
    elif mask is None:
        padded = pad(positions, (0, extra)).expand(rows, -1)
        segments = pad((padded.diff() != 1).cumsum(-1), (1, 0))

    local = {
        key: mine(value) if torch.is_tensor(value) and value.shape == tokens.shape else value
        for key, value in batch.items()
    }
    local["position_ids"] = mine(positions)
    # With a mask, the model does not look for packed sequences in its slice alone.
    local["attention_mask"] = torch.ones_like(local["input_ids"])
    if "labels" in batch:
        # Shifted first, since a slice's last token predicts the next slice's first.
        shifted = batch.get("shift_labels")
        if shifted is None:
            shifted = pad(batch["labels"][:, 1:], (0, 1), value=_IGNORED_LABEL)
        local["labels"] = local["shift_labels"] = mine(shifted, _IGNORED_LABEL)
    whole_mask = None if mask is None else pad(mask, (0, extra)).bool()
    return local, WholeSequence(group, length + extra, whole_mask, segments)


def join_slices(part: torch.Tensor, group: dist.ProcessGroup, length: int) -> torch.Tensor:
    parts = [torch.empty_like(part) for _ in range(group.size())]
    dist.all_gather(parts, part.contiguous(), group=group)
    return torch.cat(parts, dim=1)[:, :length]


def to_whole_sequence(states: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """From (batch, heads, slice, width) to (batch, some heads, sequence, width)."""
    # Grouped-query heads are repeated until each rank gets whole ones.
    repeats = group.size() // math.gcd(states.shape[_HEADS], group.size())
    if repeats > 1:
        states = states[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)
    return _trade(states, group, split=_HEADS, join=_SEQUENCE)


def to_own_slice(output: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """From (batch, sequence, some heads, width) to (batch, slice, heads, width)."""
    return _trade(output, group, split=1, join=2)


def _trade(tensor: torch.Tensor, group: dist.ProcessGroup, split: int, join: int) -> torch.Tensor:
    traded: torch.Tensor = _AllToAll.apply(tensor, group, split, join)  # type: ignore[no-untyped-call]
    return traded


class _AllToAll(torch.autograd.Function):
    """An all-to-all that splits one dimension and joins another. Its gradient goes back."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any, split: int, join: int) -> torch.Tensor:
        ctx.back = (group, join, split)
        sent = torch.stack(tensor.chunk(group.size(), dim=split))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return torch.cat(received.unbind(), dim=join)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _trade(gradients[0], *ctx.back), None, None, None
