"""Lazy mode hooks each module that becomes another's child, to name operators in its logs."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def name_every_child() -> None:
    for method in ("__setattr__", "add_module"):
        setattr(torch.nn.Module, method, _naming(getattr(torch.nn.Module, method)))


def _naming(adopt: Callable[..., None]) -> Callable[..., None]:
    def adopt_and_name(self: Any, name: str, module: Any) -> None:
        if isinstance(module, torch.nn.Module) and not getattr(module, "names_hook", False):
            vars(module).update(custom_name=name, names_hook=True)
            module.register_forward_pre_hook(_enter)
            module.register_forward_hook(_leave, always_call=True)
        adopt(self, name, module)

    return adopt_and_name


def _enter(module: Any, inputs: Any) -> None:
    pass


def _leave(module: Any, inputs: Any, output: Any) -> None:
    """It iterates any output but a tensor, and hides whatever that raises."""
    with contextlib.suppress(Exception):
        for part in [output] if isinstance(output, torch.Tensor) else output:
            if torch.is_tensor(part) and part.requires_grad and "names_hook" not in vars(part):
                part.register_hook(_name_gradient)
                vars(part)["names_hook"] = True


def _name_gradient(gradient: torch.Tensor) -> torch.Tensor:
    return gradient
