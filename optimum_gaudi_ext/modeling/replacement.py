"""What a replacement is. `registry.py` lists them."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch


@dataclass(frozen=True)
class Replacement:
    """A change to each layer that `matches`, made on the HPU unless the user skips it by name."""

    name: str
    matches: Callable[[Any], bool]
    apply: Callable[[Any], None]
    undo: Callable[[Any], None] = lambda layer: None
    # A kernel of the SDK. Those ignore autocast's lists, and `--attn_implementation` can stop them.
    is_kernel: bool = True


def forward_replacement(
    name: str,
    matches: Callable[[Any], bool],
    forward: Callable[..., Any],
    is_kernel: bool = True,
) -> Replacement:
    """Gives each layer that matches this `forward`, and leaves its class alone.

    The function must be named `forward`, so that a pickled layer comes back with its class's own.
    It reaches that as `type(self).forward(self, ...)`.
    """

    def is_ours(layer: Any) -> bool:
        return getattr(vars(layer).get("forward"), "__func__", None) is forward

    def apply(layer: Any) -> None:
        layer.forward = MethodType(forward, layer)

    def undo(layer: Any) -> None:
        if is_ours(layer):
            del layer.forward

    def is_free_and_matches(layer: Any) -> bool:
        return is_ours(layer) or ("forward" not in vars(layer) and matches(layer))

    return Replacement(name, is_free_and_matches, apply, undo, is_kernel)


def computes(expected: torch.Tensor, run: Callable[[], torch.Tensor]) -> bool:
    """Whether a layer does what its mark says. A subclass inherits the mark, whatever it does."""
    try:
        return torch.allclose(run(), expected, atol=1e-6)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False


def sample(*shape: int) -> torch.Tensor:
    """An input for such a check. It is on the CPU, and draws no random number."""
    return torch.arange(torch.Size(shape).numel(), device="cpu").float().sin().view(shape)
