"""On Transformers 4.55, does for optimum-habana's models and trainer what its own arguments do."""

import importlib
import sys
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import FLASH_FLAGS, FUSED_ATTENTION, GRAPH_FLAGS


def is_available() -> bool:
    """Imports nothing of it: on another Transformers, a leftover install fails to import."""
    is_there = "optimum.habana" in sys.modules or all(map(find_spec, ("optimum", "optimum.habana")))
    return is_there and version("transformers").startswith("4.55.")


def import_failure() -> str | None:
    """Import it, which loads the SDK. Returns a notice if that fails."""
    try:
        importlib.import_module("optimum.habana.transformers.modeling_utils")
    except Exception as error:
        return (
            f"optimum-habana is installed but failed to import ({type(error).__name__}: {error}), "
            "so its models and its trainer are not to be had. It needs torchvision, and a `pip` "
            "on the PATH that lists habana-torch-plugin. Repair it, or uninstall it."
        )
    return None


def adapt_models() -> None:
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()


def check_flags(arguments: Any, plan: Plan, chosen_optimizer: str | None) -> list[str]:
    """Refuse or name what its trainer would get wrong or pass over in silence."""
    if arguments.fp16 or arguments.fp16_full_eval:
        raise GaudiError(
            "optimum-habana has no fp16. Use --bf16, or Transformers 5 and this package's trainer."
        )
    graphs = ("use_hpu_graphs", *GRAPH_FLAGS)
    unfused = arguments.attn_implementation != FUSED_ATTENTION
    reasons = {
        "needs Transformers 5 and this package's trainer": ("shape_buckets",),
        "needs --use_lazy_mode": graphs if plan.mode == "eager" else (),
        f"needs --attn_implementation {FUSED_ATTENTION}": FLASH_FLAGS if unfused else (),
    }
    unused = [
        f"--{name} ({why})"
        for why, names in reasons.items()
        for name in names
        if getattr(arguments, name)
    ]
    if chosen_optimizer and arguments.gaudi_config_name and plan.fused_adam:
        unused.append(f"{chosen_optimizer} (use_fused_adam in the Gaudi config wins there)")
    notice = f"optimum-habana's trainer goes on without {'; '.join(unused)}."
    return [f"{notice} Remove those flags, or fix each cause."] if unused else []


def field_values(arguments: Any, plan: Plan) -> dict[str, Any]:
    """Its trainer knows no plan: it reads these fields, and takes unset for false."""
    values = {
        "use_habana": True,
        "use_lazy_mode": plan.mode == "lazy",
        "attn_implementation": arguments.attn_implementation or "eager",
    }
    if plan.mode == "eager":
        values |= dict.fromkeys(GRAPH_FLAGS, False)
    elif arguments.use_hpu_graphs:
        values["use_hpu_graphs_for_inference"] = True
    return values


def variables(arguments: Any) -> dict[str, str]:
    """Its attention and its accelerator read these."""
    found = {name.upper(): "1" for name in FLASH_FLAGS[:2] if getattr(arguments, name)}
    if arguments.fp8:
        found["ACCELERATE_MIXED_PRECISION"] = "fp8"
    if arguments.compile_dynamic is not None:
        found["ACCELERATE_DYNAMO_USE_DYNAMIC"] = str(arguments.compile_dynamic)
    return found


def prepare_engines(arguments: Any) -> None:
    """Call this once the parent class has started the processes and read the DeepSpeed config."""
    if arguments.dataloader_drop_last:
        arguments.accelerator_config.even_batches = False
    if arguments.world_size > 1:
        _make_groups(arguments.context_parallel_size)
    if arguments.deepspeed:
        _use_its_deepspeed_config(arguments)


def _make_groups(context_parallel_size: int) -> None:
    from optimum.habana.distributed import parallel_state

    if parallel_state.is_unitialized():  # Its spelling.
        parallel_state.initialize_model_parallel(
            sequence_parallel_size=context_parallel_size, use_fp8=False
        )


def _use_its_deepspeed_config(arguments: Any) -> None:
    """Its trainer casts the model to the config's dtype, which the stock class takes for fp16."""
    from accelerate.utils import DeepSpeedPlugin
    from optimum.habana.transformers.integrations.deepspeed import GaudiTrainerDeepSpeedConfig

    config = GaudiTrainerDeepSpeedConfig(arguments.hf_deepspeed_config.config)
    config.trainer_config_process(arguments)
    arguments.hf_deepspeed_config = config
    arguments.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=config)
