"""Calls into the loaded SDK. Each imports it late, because an import would load it."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def mark_step() -> None:
    from habana_frameworks.torch import core

    core.mark_step()


def fused_adamw_class() -> type[torch.optim.Optimizer]:
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW

    return FusedAdamW


def fused_clip_norm(parameters: list[torch.nn.Parameter], max_norm: float) -> Any:
    from habana_frameworks.torch.hpex.normalization import FusedClipNorm

    return FusedClipNorm(parameters, max_norm)


def fused_attention(*arguments: Any) -> torch.Tensor:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    return FusedSDPA.apply(*arguments)


def fused_rms_norm(*arguments: Any) -> torch.Tensor:
    from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

    return FusedRMSNorm.apply(*arguments)


def fused_rotary(*arguments: Any) -> torch.Tensor:
    from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingHelperV2

    return RotaryPosEmbeddingHelperV2.apply(*arguments)


def fused_ctc(*arguments: Any) -> torch.Tensor:
    from habana_frameworks.torch.hpex.kernels import CTCLoss

    return CTCLoss.apply(*arguments)


def trains_fused_experts() -> bool:
    """Release 1.19 has the operator, but no gradient for it."""
    return hasattr(torch.ops.hpu, "mixture_of_experts") and _release() >= (1, 20, 1)


@functools.cache
def _release() -> tuple[int, ...]:
    try:
        return Version(metadata.version("habana-torch-plugin")).release
    except metadata.PackageNotFoundError:
        return ()


def fused_experts(*arguments: Any) -> torch.Tensor:
    result: torch.Tensor = torch.ops.hpu.mixture_of_experts.fused_weights(*arguments)
    return result


def fp8_recipe(fp8_format: str, **settings: Any) -> Any:
    from intel_transformer_engine import recipe

    return recipe.DelayedScaling(fp8_format=recipe.Format[fp8_format], **settings)


def fp8_autocast(enabled: bool, recipe: Any) -> AbstractContextManager[None]:
    from intel_transformer_engine import fp8_autocast

    return fp8_autocast(enabled=enabled, fp8_recipe=recipe)


def fp8_activation_checkpointing() -> AbstractContextManager[None]:
    from intel_transformer_engine.distributed import activation_checkpointing

    return activation_checkpointing()


def name() -> str:
    from habana_frameworks.torch import hpu

    return hpu.get_device_name()


def synchronize() -> None:
    from habana_frameworks.torch import hpu

    hpu.synchronize()


def enable_dynamic_shapes() -> None:
    from habana_frameworks.torch import hpu

    hpu.enable_dynamic_shape()


@contextmanager
def dynamic_shapes() -> Iterator[None]:
    from habana_frameworks.torch import hpu

    was_on = hpu.get_dynamic_shape_status()
    hpu.enable_dynamic_shape()
    try:
        yield
    finally:
        if not was_on:
            hpu.disable_dynamic_shape()


def device_metrics() -> dict[str, float]:
    """Memory, under optimum-habana's names, and compilations. None of it waits for the card."""
    from habana_frameworks.torch import hpu
    from habana_frameworks.torch.hpu.metrics import metric_global

    memory = hpu.memory_stats()
    names = {"memory_allocated": "InUse", "max_memory_allocated": "MaxInUse"}
    metrics = {
        f"{name} (GB)": round(memory[key] / 2**30, 2)
        for name, key in {**names, "total_memory_available": "Limit"}.items()
    }
    if compilations := metric_global("graph_compilation"):
        metrics["graph_compilations"] = dict(compilations.stats())["TotalNumber"]
    return metrics
