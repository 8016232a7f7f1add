"""Counts the padding in what a module was called with, at no cost in the device's counts."""

import functools
import inspect
from typing import Any

from optimum_gaudi_ext.simulator.events import uncounted

# Each mask's name, and whether its zeros are the padding.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}


@functools.cache
def _parameters(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def masked(module: Any, positional: tuple[Any, ...], keywords: Any) -> tuple[int, int] | None:
    """The padding and all tokens, if a mask of rows by tokens was passed."""
    given = {**dict(zip(_parameters(type(module).forward), positional, strict=False)), **keywords}
    for name, zeros_pad in _MASKS.items():
        mask: Any = given.get(name)
        if hasattr(mask, "numel") and mask.ndim == 2:
            zeros = int((uncounted(mask) == 0).sum())
            return zeros if zeros_pad else mask.numel() - zeros, mask.numel()
    return None


def packed(keywords: Any) -> tuple[int, int] | None:
    """The same for packed rows, where each padding token is a sequence of its own."""
    positions = keywords.get("position_ids")
    if not hasattr(positions, "numel") or positions.ndim != 2:
        return None
    starts = uncounted(positions) == 0
    alone = (starts[:, :-1] & starts[:, 1:]).sum() + starts[:, -1].sum()
    return int(alone), positions.numel()


def embedded(module: Any, positional: tuple[Any, ...]) -> tuple[int, int] | None:
    """The same, from the ids that an embedding with a padding index gets."""
    import torch

    if not isinstance(module, torch.nn.Embedding) or module.padding_idx is None or not positional:
        return None
    return int((uncounted(positional[0]) == module.padding_idx).sum()), positional[0].numel()
