"""Between Accelerate's arguments and the plan."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from accelerate.utils import DynamoBackend

from optimum_gaudi_ext.integrations.deepspeed import is_zero3
from optimum_gaudi_ext.planning.config import GaudiConfig, checked_copy, default_config
from optimum_gaudi_ext.planning.inputs import Options
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.training.flags.startup import make_and_apply_plan


def plan_accelerator(
    given: Mapping[str, Any],
    use_habana: bool | None,
    use_lazy_mode: bool | None,
    torch_compile: bool,
    pure_bf16: bool,
    gaudi_config: object,
) -> tuple[Plan, GaudiConfig, dict[str, Any]]:
    """Returns the plan, its config, and the arguments through which the parent learns of it."""
    switches = {"use_habana": use_habana, "use_lazy_mode": use_lazy_mode}
    for name, value in {**switches, "torch_compile": torch_compile, "pure_bf16": pure_bf16}.items():
        if value not in (True, False, None):
            raise GaudiError(f"{name} must be True or False, not {value!r}.")
    if not isinstance(gaudi_config, GaudiConfig | str | os.PathLike | None):
        raise GaudiError(f"gaudi_config must be a GaudiConfig or its name, not {gaudi_config!r}.")

    backend = _backend(given)
    precision = str(given.get("mixed_precision") or os.getenv("ACCELERATE_MIXED_PRECISION", "no"))
    plugin = given.get("deepspeed_plugin") or given.get("deepspeed_plugins") or {}
    plugins = list(plugin.values()) if isinstance(plugin, Mapping) else [plugin]
    options = Options(
        use_habana=use_habana,
        use_lazy_mode=use_lazy_mode,
        use_cpu=bool(given.get("cpu")),
        torch_compile=bool(torch_compile or backend),
        compile_backend=backend,
        mixed_precision="bf16" if pure_bf16 and precision == "no" else precision,
        pure_bf16=pure_bf16,
        deepspeed=_uses(given, "deepspeed"),
        zero3=any(plugin.zero_stage == 3 for plugin in plugins) if plugins else is_zero3(None),
        fsdp=_uses(given, "fsdp"),
        gaudi_config_name=str(gaudi_config)
        if isinstance(gaudi_config, str | os.PathLike)
        else None,
    )
    own, notices = (
        (None, []) if not isinstance(gaudi_config, GaudiConfig) else checked_copy(gaudi_config)
    )
    plan, config = make_and_apply_plan(options, False, notices, own)

    planned: dict[str, Any] = {"cpu": True} if plan.force_cpu else {}
    if plan.mixed_precision != precision:
        planned["mixed_precision"] = plan.mixed_precision
    if plan.mode == "compile" and (chosen := plan.compile_backend or "inductor") != backend:
        if plugin := copy.copy(given.get("dynamo_plugin")):
            plugin.backend = DynamoBackend(chosen.upper())
        planned.update({"dynamo_plugin": plugin} if plugin else {"dynamo_backend": chosen})
    return plan, config or default_config(), planned


def _backend(given: Mapping[str, Any]) -> str | None:
    named = getattr(given.get("dynamo_plugin"), "backend", given.get("dynamo_backend"))
    name = str(getattr(named, "value", named) or os.getenv("ACCELERATE_DYNAMO_BACKEND", "no"))
    return None if name.lower() == "no" else name.lower()


def _uses(given: Mapping[str, Any], engine: str) -> bool:
    plugin = given.get(f"{engine}_plugin") or given.get(f"{engine}_plugins")
    return bool(plugin) or environment.is_true(f"ACCELERATE_USE_{engine.upper()}")
