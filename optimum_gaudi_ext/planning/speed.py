"""Which of the flags that only affect speed can take effect, and why the others can't."""

from dataclasses import dataclass, fields, replace
from typing import Any

from optimum_gaudi_ext.planning.inputs import Options
from optimum_gaudi_ext.planning.plan import Plan

FUSED_ATTENTION = "gaudi_fused_sdpa"
GRAPH_FLAGS = ("use_hpu_graphs_for_training", "use_hpu_graphs_for_inference")
FLASH_FLAGS = (
    "flash_attention_recompute",
    "flash_attention_fast_softmax",
    "flash_attention_causal_mask",
)
_COMPILE_FLAGS = (
    "compile_dynamic",
    "use_regional_compilation",
    "compile_from_sec_iteration",
    "use_compiled_autograd",
)


@dataclass(frozen=True)
class SpeedFlags:
    """Named as the flags are. A field at its default is off."""

    attn_implementation: str | None = None
    flash_attention_recompute: bool = False
    flash_attention_fast_softmax: bool = False
    flash_attention_causal_mask: bool = False
    flash_attention_fp8: bool = False
    use_hpu_graphs_for_training: bool = False
    use_hpu_graphs_for_inference: bool = False
    disable_tensor_cache_hpu_graphs: bool = False
    max_hpu_graphs: int | None = None
    pipelining_fwd_bwd: bool = False
    compile_dynamic: bool | None = None
    use_regional_compilation: bool = False
    compile_from_sec_iteration: bool = False
    use_compiled_autograd: bool = False
    minimize_memory: bool = False
    profiling_steps: int = 0
    profiling_warmup_steps: int = 0
    profiling_steps_eval: int = 0
    profiling_warmup_steps_eval: int = 0
    profiling_record_shapes: bool = True
    profiling_with_stack: bool = False
    ignore_eos: bool = False
    use_zero3_leaf_promotion: bool = False
    distribution_strategy: str = "ddp"
    skip_replacements: tuple[str, ...] | None = None

    @classmethod
    def of(cls, arguments: Any) -> "SpeedFlags":
        given = {field.name: getattr(arguments, field.name) for field in fields(cls)}
        given["use_hpu_graphs_for_inference"] |= arguments.use_hpu_graphs
        given["skip_replacements"] = tuple(arguments.skip_replacements or ()) or None
        return cls(**{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Run:
    """What the trainer knows that bears on these flags."""

    processes: int = 1
    generates: bool = False
    # Of the prepared model. None for one that is not Transformers'.
    fused_attention: bool | None = True
    splits_sequences: bool = False
    zero3: bool = False
    recomputes: bool = False


_OFF: dict[str, Any] = {field.name: field.default for field in fields(SpeedFlags)}


def effective_flags(
    asked: SpeedFlags, plan: Plan, options: Options, run: Run
) -> tuple[SpeedFlags, list[str]]:
    """Return what takes effect, and one notice that names the rest."""
    kept, unused = asked, []

    def drop(flags: tuple[str, ...], condition: object, why: str) -> None:
        nonlocal kept
        given = [name for name in flags if getattr(kept, name) != _OFF[name]]
        if condition and given:
            unused.append(f"{', '.join(f'--{name}' for name in given)} ({why})")
            kept = replace(kept, **{name: _OFF[name] for name in given})

    fused = ("attn_implementation",) if asked.attn_implementation == FUSED_ATTENTION else ()
    lazy_flags = (*GRAPH_FLAGS, "pipelining_fwd_bwd")
    graph_options = ("disable_tensor_cache_hpu_graphs", "max_hpu_graphs")
    hpu_flags = (*fused, *FLASH_FLAGS, *lazy_flags, *graph_options, "skip_replacements")
    drop(hpu_flags, plan.device != "hpu", "no Gaudi")

    drop(fused, not run.fused_attention, "this model can't take fused attention")
    if kept.attn_implementation is None and run.fused_attention and plan.device == "hpu":
        kept = replace(kept, attn_implementation=FUSED_ATTENTION)
    unfused = kept.attn_implementation != FUSED_ATTENTION
    needs_fused = f"needs a model with --attn_implementation {FUSED_ATTENTION}"
    drop(FLASH_FLAGS, unfused, needs_fused)
    drop(FLASH_FLAGS[:2], plan.mixed_precision == "fp16", "the kernel has no fp16; use --bf16")
    drop(
        ("flash_attention_fast_softmax",),
        plan.mixed_precision not in ("bf16", "fp8") and not options.deepspeed,
        "needs --bf16",
    )
    drop(
        ("flash_attention_fast_softmax",),
        kept.flash_attention_recompute and not kept.flash_attention_causal_mask,
        "with --flash_attention_recompute it needs --flash_attention_causal_mask",
    )
    drop(("flash_attention_fp8",), True, "the SDK's fp8 attention can't train")

    drop(lazy_flags, plan.mode != "lazy", "needs --use_lazy_mode")
    # A graph would freeze the branches that stock attention takes on a mask's values.
    drop(GRAPH_FLAGS, unfused and run.fused_attention is not None, needs_fused)
    drop(GRAPH_FLAGS, options.deepspeed or options.fsdp, "DeepSpeed and FSDP move the weights")
    drop(GRAPH_FLAGS, run.splits_sequences, "a graph can't hold the ranks' exchanges")
    drop(GRAPH_FLAGS[:1], run.recomputes, "a graph can't hold --gradient_checkpointing")
    drop(GRAPH_FLAGS[:1], plan.mixed_precision == "fp8", "a graph would freeze fp8's scales")
    no_graphs = not any(getattr(kept, name) for name in GRAPH_FLAGS)
    drop(graph_options, no_graphs, "needs HPU graphs")

    drop(_COMPILE_FLAGS, plan.mode != "compile", "needs --torch_compile")
    drop(("use_compiled_autograd",), run.processes > 1, "works with one process only")
    drop(("minimize_memory",), True, "Accelerate can't pass it to the fp8 layers")
    drop(("profiling_warmup_steps",), not kept.profiling_steps, "needs --profiling_steps")
    drop(
        ("profiling_warmup_steps_eval",),
        not kept.profiling_steps_eval,
        "needs --profiling_steps_eval",
    )
    drop(
        ("profiling_record_shapes", "profiling_with_stack"),
        not (kept.profiling_steps or kept.profiling_steps_eval),
        "needs --profiling_steps or --profiling_steps_eval",
    )
    drop(("ignore_eos",), not run.generates, "needs --predict_with_generate")
    drop(("use_zero3_leaf_promotion",), not run.zero3, "needs DeepSpeed ZeRO-3")
    drop(("distribution_strategy",), run.processes == 1, "needs several processes")
    drop(
        ("distribution_strategy",), options.deepspeed or options.fsdp, "the engine averages itself"
    )

    notice = f"The run goes on without {'; '.join(unused)}. Remove those flags, or fix each cause."
    return kept, [notice] if unused else []
