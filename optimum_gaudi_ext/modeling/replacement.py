"""What a replacement is. `registry.py` lists them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch

from optimum_gaudi_ext.planning.inputs import Mode
from optimum_gaudi_ext.planning.plan import Plan

_ANY_WIDTH = 128


@dataclass(frozen=True)
class Example:
    """A small case on which `kernel`, on the card, must equal `stock`, on the CPU.

    In compile mode `kernel` is compiled, so make its constants beforehand.
    """

    label: str  # Each label is checked once, so it names whatever tells two layers' cases apart.
    stock: Callable[..., torch.Tensor]
    kernel: Callable[..., torch.Tensor]
    inputs: Callable[[], Sequence[torch.Tensor]]  # Their gradients are compared too.


@dataclass(frozen=True)
class Replacement:
    """A change to each layer that `matches`, made on the HPU unless the user skips it by name.

    What it leaves in the forward pass must compile with no break, so it keeps Python state only
    through `shared_work.py`. Where it leaves a call to the stock code, it tells `standing.py`.
    It names its attributes on a layer `_gaudi_...`, so that `pickling.py` leaves them out.
    """

    name: str
    matches: Callable[[Any], bool]
    apply: Callable[[Any], None]
    undo: Callable[[Any], None] = lambda layer: None
    # A kernel of the SDK. Those ignore autocast's lists, and `--attn_implementation` can stop them.
    is_kernel: bool = True
    examples: Callable[[Any], Iterable[Example]] = lambda layer: ()
    why_not: Callable[[Plan], str | None] = lambda plan: None  # If it is not for every run.
    scope: str = ""  # For the plan, if it acts on some calls only.


def only_in(*modes: Mode) -> Callable[[Plan], str | None]:
    """For `why_not`."""

    def why_not(plan: Plan) -> str | None:
        mode = "eager" if plan.compile_backend == "eager" else plan.mode
        return None if mode in modes else f"it is not for {mode} mode"

    return why_not


def forward_replacement(
    name: str,
    matches: Callable[[Any], bool],
    forward: Callable[..., Any],
    is_kernel: bool = True,
    examples: Callable[[Any], Iterable[Example]] | None = None,
    why_not: Callable[[Plan], str | None] = lambda plan: None,
) -> Replacement:
    """Gives each layer that matches this `forward`, and leaves its class alone.

    It reaches the class's own as `type(self).forward(self, ...)`. A kernel with no `examples` is
    checked on one input, as wide as the last axis of the layer's `weight`.
    """

    def is_ours(layer: Any) -> bool:
        return getattr(vars(layer).get("forward"), "__func__", None) is forward

    def apply(layer: Any) -> None:
        layer.forward = MethodType(forward, layer)

    def undo(layer: Any) -> None:
        if is_ours(layer):
            del layer.forward

    def is_free_and_matches(layer: Any) -> bool:
        # Accelerate and Hub kernels leave the class's own there, as a bound method.
        held = vars(layer).get("forward")
        is_free = held is None or getattr(held, "__func__", None) is type(layer).forward
        return is_ours(layer) or (is_free and matches(layer))

    def by_its_weights(layer: Any) -> list[Example]:
        return [_example_for(layer, forward)] if is_kernel and hasattr(layer, "weight") else []

    examples = examples or by_its_weights
    return Replacement(name, is_free_and_matches, apply, undo, is_kernel, examples, why_not)


def _example_for(layer: Any, forward: Callable[..., Any]) -> Example:
    """With weights of its own: the layer's may be sharded, or not loaded yet."""
    weights = layer.named_parameters(recurse=False)
    shapes = {name: tuple(getattr(weight, "ds_shape", weight.shape)) for name, weight in weights}
    if hasattr(layer.weight, "_fsdp_flattened"):  # FSDP 1 has not kept its shape.
        shapes = {"weight": (_ANY_WIDTH,)}
    stand_in = object.__new__(type(layer))  # FSDP 2's classes can't be copied.
    vars(stand_in).update(vars(layer))
    stand_in._parameters = {k: v for k, v in layer._parameters.items() if k not in shapes}

    def run(function: Callable[..., Any], x: torch.Tensor, *tensors: torch.Tensor) -> Any:
        for name, tensor in zip(shapes, tensors, strict=True):
            setattr(stand_in, name, tensor)
        return function(stand_in, x)

    width = shapes["weight"][-1]
    stock, kernel = (functools.partial(run, each) for each in (type(layer).forward, forward))
    label = f"{type(layer).__name__} of width {width}"
    return Example(label, stock, kernel, lambda: samples((2, 24, width), *shapes.values()))


def computes(expected: torch.Tensor, run: Callable[[], torch.Tensor]) -> bool:
    """Whether a layer does what its mark says. A subclass inherits the mark, whatever it does."""
    try:
        return torch.allclose(run(), expected, atol=1e-6)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False


def sample(*shape: int, seed: int = 0) -> torch.Tensor:
    """An input for such a check. It is on the CPU, and draws on no generator of the run."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def samples(*shapes: Sequence[int], scale: float = 1.0) -> list[torch.Tensor]:
    return [scale * sample(*shape, seed=seed) for seed, shape in enumerate(shapes, 1)]
