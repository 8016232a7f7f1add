"""The SDK's fused AdamW and fused clipping, fitted to the Trainer."""

from collections.abc import Iterable
from typing import Any

import torch

from optimum_gaudi_ext.runtime import card


def fused_adamw(arguments: Any) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class and its keywords. Weight decay comes with the Trainer's parameter groups."""
    betas = (arguments.adam_beta1, arguments.adam_beta2)
    keywords = {"lr": arguments.learning_rate, "betas": betas, "eps": arguments.adam_epsilon}
    return card.fused_adamw_class(), keywords


def make_like_torchs(optimizer: torch.optim.Optimizer) -> None:
    """Give the fused AdamW the groups and the saved state of torch's, so checkpoints move."""
    groups = _KernelGroups()
    optimizer.register_step_pre_hook(groups.split)
    optimizer.register_step_post_hook(groups.join)
    optimizer.register_state_dict_post_hook(_steps_per_parameter)
    optimizer.register_load_state_dict_pre_hook(_steps_per_group)


class _KernelGroups:
    """The kernel takes one dtype per group, and an empty group can crash it.

    They are regrouped only during a step: schedulers and checkpoints count the groups.
    """

    def __init__(self) -> None:
        self._whole: list[dict[str, Any]] = []
        self._parts: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def split(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._whole = optimizer.param_groups
        self._parts = [
            (group, {**group, "params": [w for w in group["params"] if w.dtype == dtype]})
            for group in self._whole
            for dtype in dict.fromkeys(weight.dtype for weight in group["params"])
        ]
        optimizer.param_groups = [part for _, part in self._parts]

    def join(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group, part in self._parts:
            group["step"] = max(group.get("step", 0), part.get("step", 0))
        optimizer.param_groups = self._whole


def _steps_per_parameter(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The SDK counts steps in the group, and torch in each parameter's state."""
    state = {
        index: {**saved["state"][index], "step": torch.tensor(float(group.get("step", 0)))}
        for group in saved["param_groups"]
        for index in group["params"]
        if index in saved["state"]
    }
    return {**saved, "state": state}


def accept_the_sdks_state(optimizer: torch.optim.Optimizer) -> None:
    """Let torch's AdamW load what optimum-habana saved of the fused one, steps included."""

    def convert(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        if any(torch.is_tensor(moments.get("step")) for moments in saved["state"].values()):
            return saved
        groups = [{**optimizer.defaults, **group} for group in saved["param_groups"]]
        return _steps_per_parameter(optimizer, {**saved, "param_groups": groups})

    optimizer.register_load_state_dict_pre_hook(convert)


def _steps_per_group(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    groups = []
    for group in saved["param_groups"]:
        steps = [
            int(saved["state"][i].get("step", 0)) for i in group["params"] if i in saved["state"]
        ]
        # Torch carries a group's count along without advancing it, so the larger one is right.
        groups.append({**optimizer.defaults, **group, "step": max([group.get("step", 0), *steps])})
    state = {index: {**moments, "step": 0} for index, moments in saved["state"].items()}
    return {**saved, "state": state, "param_groups": groups}


class FusedClipping:
    def __init__(self) -> None:
        self._kernel: Any = None
        self._made_for: tuple[float, torch.dtype] | None = None

    def clip(self, parameters: Iterable[Any], max_norm: float) -> torch.Tensor | None:
        """Return the norm before clipping, or None if the kernel can't take these gradients."""
        weights = [weight for weight in parameters if weight.grad is not None]
        sharded = any(hasattr(weight, "device_mesh") for weight in weights)
        if sharded or len({weight.dtype for weight in weights}) != 1:
            return None
        # The kernel keeps the limit on the card, in the gradients' dtype.
        if self._made_for != (max_norm, weights[0].dtype):
            self._made_for = (max_norm, weights[0].dtype)
            self._kernel = card.fused_clip_norm(weights, max_norm)
        norm: torch.Tensor = self._kernel.clip_norm(weights)
        return norm.reshape(())
