"""DeepSpeed, through API that Intel's fork (0.14 and later) has too."""

import copy
import functools
import json
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.parallel.parameters import parameter_groups  # isort: skip  # Before torch.
import torch

from optimum_gaudi_ext.integrations.zero3_checkpointing import mend_checkpointing
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment

_RATES = ("warmup_min_lr", "warmup_max_lr", "cycle_min_lr", "cycle_max_lr", "lr_range_test_min_lr")


def start_deepspeed(
    model: torch.nn.Module,
    config: Mapping[str, Any] | str | os.PathLike[str],
    training_data: Any = None,
    mpu: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """Start DeepSpeed with `parameter_groups`; return its engine, optimizer, loader, scheduler.

    An `optimizer.type` that is a dotted path names a `torch.optim.Optimizer` subclass. With no
    `training_data` there is no optimizer. `config`, a dictionary or a JSON file, is not changed.
    """
    settings = copy.deepcopy(dict(config)) if isinstance(config, Mapping) else _read(Path(config))
    options: dict[str, Any] = {}
    if training_data is None:
        settings.pop("optimizer", None)
        settings.pop("scheduler", None)
        if settings.get("zero_optimization", {}).get("stage") in (1, 2):  # They shard an optimizer.
            del settings["zero_optimization"]
    else:
        options = {"training_data": training_data, **_optimizer_options(model, settings)}

    import deepspeed

    if is_zero3(settings):
        mend_checkpointing(model)
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        model=model, config=settings, mpu=mpu, **options
    )
    return engine, None if training_data is None else optimizer, loader, scheduler


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise GaudiError(f"The DeepSpeed config {path} can't be read: {error}") from error


def _optimizer_options(model: torch.nn.Module, settings: dict[str, Any]) -> dict[str, Any]:
    kind = settings.get("optimizer", {}).get("type")
    keywords = settings.get("optimizer", {}).get("params", {})
    if not isinstance(kind, str) or not isinstance(keywords.get("lr"), int | float):
        raise GaudiError(
            "To train, the DeepSpeed config needs optimizer.type and optimizer.params.lr."
        )
    groups = parameter_groups(model, keywords["lr"], keywords.get("weight_decay", 0.0))
    _scale_schedule(
        settings.get("scheduler", {}), [group["lr_scale"] for group in groups], keywords
    )
    if "." not in kind:
        return {"model_parameters": groups}
    del settings["optimizer"]
    settings["zero_allow_untested_optimizer"] = True
    optimizer_class = _optimizer_class(kind)
    return {"model_parameters": groups, "optimizer": lambda made: optimizer_class(made, **keywords)}


def _scale_schedule(scheduler: dict[str, Any], scales: list[float], keywords: Any) -> None:
    """DeepSpeed's schedulers set each group's rate outright, unless they get one per group."""
    rates = scheduler.setdefault("params", {})
    if scheduler.get("type") in ("WarmupLR", "WarmupDecayLR"):
        rates.setdefault("warmup_max_lr", keywords["lr"])
    if set(scales) != {1}:
        for name in _RATES:
            if isinstance(rates.get(name), int | float):
                rates[name] = [rates[name] * scale for scale in scales]


def _optimizer_class(path: str) -> Any:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise GaudiError(f"optimizer.type {path} can't be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise GaudiError(f"optimizer.type {path} is not a subclass of torch.optim.Optimizer.")
    return found


def is_zero3(config: Any) -> bool:
    """Of a config, a dictionary or its file, or else of what `accelerate launch` has exported."""
    from accelerate.utils.deepspeed import HfDeepSpeedConfig  # It needs no DeepSpeed.

    if not config and environment.is_true("ACCELERATE_USE_DEEPSPEED"):
        config = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        if config == "none":
            return os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3"
    try:
        given = config if isinstance(config, dict) else str(config)
        return bool(config and HfDeepSpeedConfig(given).is_zero3())
    except (OSError, ValueError, AttributeError):  # Whoever uses the config says what is wrong.
        return False


def await_gathers_on_the_cpu(plugin: Any, device: torch.device) -> None:
    """DeepSpeed 0.16 waits only for the last gather of a module's weights.

    A card runs them in order, but gloo does not, and ZeRO-3 would load or save unwritten memory.
    """
    if device.type != "cpu" or getattr(plugin, "zero_stage", None) != 3:
        return
    from deepspeed import comm

    if not isinstance(gather := comm.all_gather_into_tensor, functools.partial):
        comm.all_gather_into_tensor = functools.partial(_awaited, gather)


def _awaited(gather: Any, *positional: Any, **keywords: Any) -> Any:
    if (work := gather(*positional, **keywords)) is not None:
        work.wait()
    return work


def promote_to_leaves(model: torch.nn.Module) -> bool:
    """Have ZeRO-3 gather each decoder layer whole. Returns whether the model names such layers."""
    from deepspeed.utils import set_z3_leaf_modules

    modules = list(model.modules())
    names = {
        name for module in modules for name in getattr(module, "_no_split_modules", None) or ()
    }
    if classes := list({type(module) for module in modules if type(module).__name__ in names}):
        set_z3_leaf_modules(model, classes)
    return bool(classes)
