"""Between the arguments' fields and the plan: what was asked, and what the plan fills in."""

import os
from typing import Any

from optimum_gaudi_ext.integrations.deepspeed import is_zero3
from optimum_gaudi_ext.planning.inputs import Options
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.training.flags.defaults import given_value
from optimum_gaudi_ext.training.flags.fields import GaudiFields
from optimum_gaudi_ext.training.flags.removed import removed_flag_variables

# optimum-habana's, so that a job that moves over trains as it did.
GAUDI_DEFAULTS = {
    "optim": "adamw_torch",
    "adam_epsilon": 1e-6,
    "ddp_bucket_cap_mb": 230,
    "ddp_find_unused_parameters": False,
}


def read_options(arguments: Any) -> Options:
    """`accelerate launch` passes its settings in variables, which count as flags here."""
    inherited_backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    backend = given_value(arguments, "torch_compile_backend") or arguments.torchdynamo
    backend = backend or (None if inherited_backend == "no" else inherited_backend)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    optim = "adafactor" if arguments.adafactor else given_value(arguments, "optim")
    in_bf16 = arguments.bf16 or arguments.pure_bf16
    return Options(
        use_habana=_three_state(arguments.use_habana),
        use_lazy_mode=_three_state(arguments.use_lazy_mode),
        use_cpu=bool(given_value(arguments, "use_cpu") or arguments.no_cuda),
        torch_compile=bool(arguments.torch_compile or arguments.torch_compile_mode or backend),
        compile_backend=backend,
        mixed_precision="fp16" if arguments.fp16 else "bf16" if in_bf16 else precision,
        pure_bf16=bool(arguments.pure_bf16),
        fp8=bool(arguments.fp8),
        cpu_amp=arguments.half_precision_backend == "cpu_amp",
        deepspeed=bool(arguments.deepspeed) or environment.is_true("ACCELERATE_USE_DEEPSPEED"),
        zero3=is_zero3(arguments.deepspeed),
        fsdp=bool(arguments.fsdp) or environment.is_true("ACCELERATE_USE_FSDP"),
        ddp_backend=given_value(arguments, "ddp_backend"),
        gaudi_config_name=arguments.gaudi_config_name,
        chosen_optimizer=optim and f"--optim {getattr(optim, 'value', optim)}",
        clips_gradients=bool(arguments.max_grad_norm and arguments.max_grad_norm > 0),
    )


def recomputes(arguments: Any) -> bool:
    """Transformers is renaming this flag."""
    chosen = getattr(arguments, "activation_checkpointing", None)
    return bool(arguments.gradient_checkpointing if chosen is None else chosen)


def planned_values(arguments: Any, options: Options, plan: Plan) -> dict[str, Any]:
    """The stock fields through which the parent class learns of the plan."""
    values = {
        name: default if plan.gaudi_defaults else _parent_default(type(arguments), name)
        for name, default in GAUDI_DEFAULTS.items()
        if getattr(arguments, name) is None
    }
    if arguments.logging_nan_inf_filter is None:  # It would log a NaN as a finite loss.
        values["logging_nan_inf_filter"] = False
    if arguments.pure_bf16:
        values["bf16"] = True
    if plan.force_cpu:
        values["use_cpu"] = True
    if plan.device == "hpu" and arguments.half_precision_backend == "auto":
        values["half_precision_backend"] = "hpu_amp"
    # Accelerate fails on a backend that it can't start: off the HPU, or with no launcher.
    can_start = plan.device == "hpu" and os.environ.get("LOCAL_RANK", "-1") != "-1"
    if plan.gaudi_defaults and options.ddp_backend == "hccl" and not can_start:
        values["ddp_backend"] = None
    if "hpu_backend" in (plan.compile_backend, options.compile_backend):
        values["torch_compile_backend"] = plan.compile_backend
    return values


def flag_variables(arguments: Any) -> dict[str, str | None]:
    """The variables through which these arguments' flags reach other libraries."""
    variables: dict[str, str | None] = {**removed_flag_variables(arguments)}
    if arguments.minimize_memory:
        variables["PT_HPU_FP8_MINIMIZE_MEMORY"] = "true"
    if plugin := getattr(arguments, "fsdp_plugin_args", None):
        efficient = bool(plugin.get("cpu_ram_efficient_loading"))
        variables["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(efficient).lower()
    return variables


def _three_state(value: object) -> bool | None:
    return None if value is None else bool(value)


def _parent_default(arguments_class: type, name: str) -> Any:
    stock = next(
        base
        for base in arguments_class.__mro__
        if not issubclass(base, GaudiFields) and name in getattr(base, "__dataclass_fields__", ())
    )
    return getattr(stock, name)
