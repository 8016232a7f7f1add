"""The optimizer: the SDK's fused AdamW and clipping, and the marks that models put on weights."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import accelerate.optimizer
import torch

from optimum_gaudi_ext.parallel.parameters import (
    UNMARKED,
    Marks,
    marks_of,
    split_by_marks,
    trainable_parameters,
)
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.runtime.attributes import swapped

_WRAPPER_NAMES = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


class FusedOptimizer:
    def __init__(self) -> None:
        self._marks: dict[str, Marks] = {}
        self._clipping: Any = None
        self._clips_to: tuple[float, torch.dtype] | None = None

    def read_marks(self, model: torch.nn.Module, deepspeed_plugin: Any) -> None:
        """Let the model freeze what it wants. By name, as a move or FSDP makes new parameters."""
        trainable_parameters(model)
        weights = dict(model.named_parameters())
        if split := [name for name, w in weights.items() if getattr(w, "model_parallel", False)]:
            raise GaudiError(
                f"{split[0]} is marked model_parallel, and the trainer would average its gradient "
                "with the other ranks' parts. Write the loop yourself, with "
                "start_deepspeed(mpu=...)."
            )
        self._marks = {name: marks_of(w) for name, w in weights.items() if marks_of(w) != UNMARKED}
        config = deepspeed_plugin.deepspeed_config if deepspeed_plugin else {}
        if self._marks and {"optimizer", "scheduler"} & config.keys():
            raise GaudiError(
                f"{next(iter(self._marks))} is marked lr_scale or no_weight_decay, which the "
                "DeepSpeed config's own optimizer and scheduler would ignore. Take those out of "
                "the config."
            )

    def class_and_keywords(self, args: Any) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        """Weight decay comes with the Trainer's parameter groups."""
        betas = (args.adam_beta1, args.adam_beta2)
        keywords = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
        return card.fused_adamw_class(), keywords

    @staticmethod
    def is_fused(optimizer: Any) -> bool:
        return isinstance(getattr(optimizer, "optimizer", optimizer), card.fused_adamw_class())

    def regroup(
        self, optimizer: torch.optim.Optimizer, model: Any, saved_groups: int | None
    ) -> None:
        """`saved_groups` is the number that a checkpoint to resume from has."""
        if self._marks:
            marks = {
                weight: self._marks.get(_WRAPPER_NAMES.sub("", name), UNMARKED)
                for name, weight in model.named_parameters()
            }
            optimizer.param_groups[:] = split_by_marks(optimizer.param_groups, marks)
        # optimum-habana leaves empty groups out, and its scheduler's state counts the groups too.
        filled = [group for group in optimizer.param_groups if group["params"]]
        if len(optimizer.param_groups) > len(filled) == saved_groups:
            optimizer.param_groups[:] = filled

    def clip(self, parameters: Iterable[Any], max_norm: float) -> torch.Tensor | None:
        """Return the norm before clipping, or None if the kernel can't take these gradients."""
        weights = [weight for weight in parameters if weight.grad is not None]
        sharded = any(hasattr(weight, "device_mesh") for weight in weights)
        if sharded or len({weight.dtype for weight in weights}) != 1:
            return None
        # The kernel keeps the limit on the card, in the gradients' dtype.
        if self._clips_to != (max_norm, weights[0].dtype):
            self._clips_to = (max_norm, weights[0].dtype)
            self._clipping = card.fused_clip_norm(weights, max_norm)
        norm: torch.Tensor = self._clipping.clip_norm(weights)
        return norm.reshape(())


def match_torch_adamw(optimizer: torch.optim.Optimizer) -> None:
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


def one_search_for_lomo() -> swapped:
    """Around a run. Accelerate searches all of `sys.path` for that package, twice in each step."""
    search = vars(accelerate.optimizer).get("is_lomo_available", bool)
    return swapped(accelerate.optimizer, "is_lomo_available", functools.cache(search))
