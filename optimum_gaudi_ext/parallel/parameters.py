"""For models that manage their own parameters, in the style of SwissArmyTransformer and Megatron.

Such a model marks a parameter with `no_weight_decay`, `lr_scale` or `model_parallel`.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from optimum_gaudi_ext.parallel.groups import current_groups

Marks = tuple[bool, float]  # No weight decay, and the learning rate's scale.
UNMARKED: Marks = (False, 1.0)


def trainable_parameters(model: Any) -> list[torch.nn.Parameter]:
    """Let the model freeze what it wants, through `disable_untrainable_params()`; list the rest."""
    if hasattr(model, "disable_untrainable_params"):
        model.disable_untrainable_params()
    return [weight for weight in model.parameters() if weight.requires_grad]


def parameter_groups(
    model: torch.nn.Module, learning_rate: float, weight_decay: float = 0.0
) -> list[dict[str, Any]]:
    """An optimizer's groups, without frozen parameters.

    Norms, biases and parameters marked `no_weight_decay` get no decay. A parameter's `lr_scale`
    multiplies its group's learning rate.
    """
    undecayed = {
        weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if "bias" in name or "norm" in type(module).__name__.lower()
    }
    weights = trainable_parameters(model)
    marks = {w: (marks_of(w)[0] or w in undecayed, marks_of(w)[1]) for w in weights}
    return split_by_marks(
        [{"params": weights, "lr": learning_rate, "weight_decay": weight_decay}], marks
    )


def marks_of(weight: torch.Tensor) -> Marks:
    return bool(getattr(weight, "no_weight_decay", False)), float(getattr(weight, "lr_scale", 1))


def split_by_marks(
    groups: Iterable[dict[str, Any]], marks: dict[Any, Marks]
) -> list[dict[str, Any]]:
    """The scale goes into a group's starting rate, which schedulers multiply."""
    return [
        {
            **group,
            "params": [w for w in group["params"] if marks.get(w, UNMARKED) == (undecayed, scale)],
            "lr": group["lr"] * scale,
            "lr_scale": scale,
            "weight_decay": 0.0 if undecayed else group.get("weight_decay", 0.0),
        }
        for group in groups
        # Unscaled first: the first group's rate is the one that is logged.
        for undecayed, scale in sorted(
            {marks.get(w, UNMARKED) for w in group["params"]}, key=lambda mark: (mark[1] != 1, mark)
        )
    ]


def sync_initial_weights(model: torch.nn.Module, mpu: Any = None) -> None:
    """Give every rank rank 0's parameters. Every rank must call this.

    Those marked `model_parallel` agree only within `mpu`'s data-parallel group, or ours without
    one. Those that ZeRO-3 has sharded are left alone.
    """
    if not dist.is_initialized():
        return
    ours = current_groups()
    data_group = mpu.get_data_parallel_group() if mpu else ours.data if ours else dist.group.WORLD
    assert data_group is not None
    for weight in model.parameters():
        if hasattr(weight, "ds_id"):
            continue
        if getattr(weight, "model_parallel", False):
            dist.broadcast(weight.data, dist.get_global_rank(data_group, 0), group=data_group)
        else:
            dist.broadcast(weight.data, 0)
