"""The Gaudi flags, as one dataclass that combines with any Transformers arguments class."""

import argparse
from dataclasses import dataclass, field, fields
from typing import Any

from transformers.training_args import OptimizerNames

from optimum_gaudi_ext.modeling.prepare import check_replacement_names
from optimum_gaudi_ext.planning.messages import GaudiError


class _SwitchAction(argparse.Action):
    """Reads `--no_name` too, which the parser offers by itself only for a default of True."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        negated = str(option_string).startswith(("--no_", "--no-"))
        setattr(namespace, self.dest, not values if negated else values)


def flag(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


def _switch(name: str, text: str, default: bool | None = None) -> Any:
    """A boolean that can stay unset, and that works bare, with a value, or as `--no_name`."""
    aliases = [f"--no_{name}", f"--no-{name.replace('_', '-')}"]
    return flag(default, text, nargs="?", const=True, aliases=aliases, action=_SwitchAction)


@dataclass(repr=False)  # A generated repr would print the tokens that the stock one masks.
class GaudiFields:
    use_habana: bool | None = _switch(
        "use_habana", "Train on a Gaudi. Unset, a Gaudi is used if there is one."
    )
    use_lazy_mode: bool | None = _switch(
        "use_lazy_mode", "Use lazy mode, or eager mode if false. Unset, the SDK decides."
    )
    gaudi_config_name: str | None = flag(None, "A gaudi_config.json: file, folder or Hub name.")
    gaudi_strict: bool = flag(False, "Raise an error when a request can't be met, not a warning.")
    continue_on_nan: bool = flag(
        False, "Go on after a NaN or infinite loss or gradient, instead of stopping."
    )

    sdp_on_bf16: bool = flag(False, "Let torch's math attention kernel reduce in bf16.")
    half_precision_backend: str = flag(
        "auto",
        "Kept for old scripts. cpu_amp ignores the Gaudi config's operator lists.",
        choices=["auto", "hpu_amp", "cpu_amp", "apex"],
    )
    pure_bf16: bool = flag(
        False, "--bf16, with the weights in bf16 too: half the memory, but small updates are lost."
    )
    fp8: bool = flag(False, "Train in fp8 with Intel's Transformer Engine.")
    minimize_memory: bool = flag(False, "Save fp8 memory. Only optimum-habana's trainer uses it.")

    cache_size_limit: int | None = flag(None, "How often Dynamo may recompile one function.")
    inline_inbuilt_nn_modules: bool | None = _switch(
        "inline_inbuilt_nn_modules", "Set the Dynamo option of this name."
    )
    allow_unspec_int_on_nn_module: bool | None = _switch(
        "allow_unspec_int_on_nn_module", "Set the Dynamo option of this name."
    )
    compile_dynamic: bool | None = _switch("compile_dynamic", "Compile for dynamic shapes.")
    use_regional_compilation: bool = flag(False, "Compile repeated blocks, not the whole model.")
    compile_from_sec_iteration: bool = flag(False, "Run the first micro-batch uncompiled.")
    use_compiled_autograd: bool = flag(False, "Compile the backward pass too. One process only.")

    use_hpu_graphs: bool = flag(False, "Old name of --use_hpu_graphs_for_inference.")
    use_hpu_graphs_for_inference: bool = flag(False, "Replay HPU graphs in evaluation.")
    use_hpu_graphs_for_training: bool = flag(False, "Replay HPU graphs in training.")
    disable_tensor_cache_hpu_graphs: bool = flag(False, "Save memory in HPU graphs.")
    max_hpu_graphs: int | None = flag(None, "The most HPU graphs to keep.")
    pipelining_fwd_bwd: bool = flag(False, "Also end the lazy graph between forward and backward.")
    non_blocking_data_copy: bool = flag(False, "Copy batches to the device without waiting.")
    shape_buckets: int = flag(0, "Pad batches to at most this many lengths. 0 is off.")

    attn_implementation: str | None = flag(
        None, "The model's attention.", choices=["eager", "sdpa", "gaudi_fused_sdpa"]
    )
    skip_replacements: list[str] | None = flag(
        None, "Leave out these changes to the model, such as fused_rms_norm."
    )
    flash_attention_recompute: bool | None = flag(
        None, "Recompute fused attention in backward, to save memory. Unset, it is on."
    )
    flash_attention_fast_softmax: bool = flag(False, "Use fused attention's fast bf16 softmax.")
    flash_attention_causal_mask: bool = flag(False, "Let fused attention apply the causal mask.")
    flash_attention_fp8: bool = flag(False, "No effect, and a warning: that kernel can't train.")
    ignore_eos: bool = _switch("ignore_eos", "Keep generating after the end token.", default=False)

    distribution_strategy: str = flag(
        "ddp", "fast_ddp makes one all-reduce per optimizer step.", choices=["ddp", "fast_ddp"]
    )
    context_parallel_size: int = flag(1, "How many processes share one sequence.")
    keep_global_batch: bool = flag(
        False, "Resume on another number of cards with the checkpoint's global batch."
    )
    use_zero3_leaf_promotion: bool = flag(False, "Have ZeRO-3 gather each decoder layer whole.")

    throughput_warmup_steps: int = flag(0, "Leave this many initial steps out of speeds.")
    adjust_throughput: bool = flag(False, "Leave logs, evaluation and saves out of speeds.")
    profiling_steps: int = flag(0, "Trace this many training steps.")
    profiling_warmup_steps: int = flag(0, "Training steps to run before the trace.")
    profiling_steps_eval: int = flag(0, "Trace this many evaluation steps.")
    profiling_warmup_steps_eval: int = flag(0, "Evaluation steps to run before the trace.")
    profiling_record_shapes: bool = flag(True, "Record tensor shapes in traces.")
    profiling_with_stack: bool = flag(False, "Record source locations in traces.")

    # Stock fields whose default depends on the device, so "not given" must be visible.
    optim: OptimizerNames | str = flag(None, "The optimizer. Unset, a Gaudi gets its fused AdamW.")
    adam_epsilon: float = flag(None, "AdamW's epsilon. Unset, 1e-6 on a Gaudi, else 1e-8.")
    logging_nan_inf_filter: bool = _switch(
        "logging_nan_inf_filter",
        "No effect, and a warning: it would log a NaN as a finite loss. See --continue_on_nan.",
    )

    # A field, because `dataclasses.replace` carries nothing else over. See defaults.py.
    gaudi_filled_fields: dict[str, Any] | None = flag(None, argparse.SUPPRESS)


_MINIMUM = {
    "cache_size_limit": 1,
    "context_parallel_size": 1,
    "max_hpu_graphs": 1,
    "shape_buckets": 0,
    "throughput_warmup_steps": 0,
    "profiling_steps": 0,
    "profiling_warmup_steps": 0,
    "profiling_steps_eval": 0,
    "profiling_warmup_steps_eval": 0,
}


def check_values(arguments: GaudiFields) -> None:
    """Catch what the command-line parser would, for values from code or a JSON file."""
    for declared in fields(GaudiFields):
        name, value = declared.name, getattr(arguments, declared.name)
        if value is None and declared.default is None:
            continue
        if name == "skip_replacements":
            check_replacement_names(value)
        choices = declared.metadata.get("choices")
        if choices and value not in choices:
            raise GaudiError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")
        if name in _MINIMUM and (type(value) is not int or value < _MINIMUM[name]):
            raise GaudiError(
                f"--{name} must be a whole number, {_MINIMUM[name]} or more, not {value!r}."
            )
        if declared.type in (bool, bool | None) and value not in (True, False, None):
            raise GaudiError(f"--{name} must be True or False, not {value!r}.")
