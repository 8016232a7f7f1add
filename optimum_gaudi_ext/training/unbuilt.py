"""Flags that are accepted, but whose feature this release lacks."""

from typing import Any

from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.training.fields import GaudiFields

_ONLY_FOR_SPEED = (
    *("use_hpu_graphs", "use_hpu_graphs_for_inference", "use_hpu_graphs_for_training"),
    *("disable_tensor_cache_hpu_graphs", "max_hpu_graphs"),
    *("pipelining_fwd_bwd", "non_blocking_data_copy", "shape_buckets", "minimize_memory"),
    *("compile_dynamic", "use_regional_compilation"),
    *("compile_from_sec_iteration", "use_compiled_autograd"),
    *("flash_attention_recompute", "flash_attention_fast_softmax", "flash_attention_causal_mask"),
    *("distribution_strategy", "use_zero3_leaf_promotion"),
    *("throughput_warmup_steps", "adjust_throughput"),
    *("profiling_steps", "profiling_warmup_steps"),
    *("profiling_steps_eval", "profiling_warmup_steps_eval"),
    *("profiling_record_shapes", "profiling_with_stack"),
)
_CHANGE_RESULTS = ("fp8", "flash_attention_fp8", "ignore_eos", "context_parallel_size")


def check_unbuilt(arguments: Any, config: GaudiConfig, plan: Plan) -> list[str]:
    """Raise for those that would change results, and return one notice for the others."""
    refused = _given(arguments, _CHANGE_RESULTS)
    if plan.device == "hpu":
        refused += [f"--{name}" for name in ("fp16", "fp16_full_eval") if getattr(arguments, name)]
    if refused:
        raise GaudiError(
            f"This release can't do {', '.join(refused)} yet, and going on without would change "
            "the results. Drop each to train."
        )
    ignored = _given(arguments, _ONLY_FOR_SPEED)
    if arguments.attn_implementation == "gaudi_fused_sdpa":
        ignored.append("--attn_implementation gaudi_fused_sdpa")
    if config.use_dynamic_shapes and plan.device == "hpu":
        ignored.append("use_dynamic_shapes of the Gaudi config")
    if not ignored:
        return []
    return [
        f"This release can't do {', '.join(ignored)} yet. That affects speed, memory or reports, "
        "not results, so the run goes on. Drop each to silence this."
    ]


def _given(arguments: Any, names: tuple[str, ...]) -> list[str]:
    return [
        f"--{name}"
        for name in names
        if getattr(arguments, name) not in (None, getattr(GaudiFields, name))
    ]
