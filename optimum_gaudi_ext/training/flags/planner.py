"""Revises the arguments' plan with what only the trainer knows: its config and its optimizer."""

from dataclasses import fields, replace
from typing import Any

from accelerate.utils import DistributedDataParallelKwargs
from transformers.utils.import_utils import is_habana_gaudi1

from optimum_gaudi_ext.modeling import compiling
from optimum_gaudi_ext.modeling.attention import KernelSettings, kernel_settings
from optimum_gaudi_ext.modeling.introspection import may_leave_weights_unused, stock_models
from optimum_gaudi_ext.modeling.prepare import prepare_model, uses_fused_attention
from optimum_gaudi_ext.modeling.recomputation import checkpointed_layers, settings_of
from optimum_gaudi_ext.planning.config import GaudiConfig, checked_copy, default_config, restored
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.plan import Plan, revise_plan
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION, Run, SpeedFlags, effective_flags
from optimum_gaudi_ext.runtime.host import read_host
from optimum_gaudi_ext.training.flags.defaults import given_value
from optimum_gaudi_ext.training.flags.options import read_options, recomputes

_READ_EARLY = (
    *(field.name for field in fields(SpeedFlags)),
    *("use_hpu_graphs", "non_blocking_data_copy", "context_parallel_size"),
    *("throughput_warmup_steps", "adjust_throughput"),
)
_NO_FILTER = (
    "--logging_nan_inf_filter is not used: it would log a NaN as a finite loss. To train on past "
    "one, pass --continue_on_nan."
)


class TrainerPlanner:
    def __init__(self, arguments: Any, config: object, own_optimizer: bool) -> None:
        self._strict = arguments.gaudi_strict
        self._reported = set(arguments.gaudi_plan.notices)
        self.own_optimizer = own_optimizer
        self._precision: str | None = None
        self._early_flags = {name: getattr(arguments, name) for name in _READ_EARLY}
        if config is None and arguments._gaudi_config is not None:
            config = restored(arguments._gaudi_config)
        if config is not None and not isinstance(config, GaudiConfig):
            raise GaudiError(
                "gaudi_config must be an optimum_gaudi_ext.GaudiConfig, not a "
                f"{type(config).__module__}.{type(config).__name__}. Make one with "
                "GaudiConfig(...) or GaudiConfig.from_pretrained(...)."
            )
        self._config_given = config is not None
        # Off the HPU a Hub config is not downloaded, and the defaults must not be saved for it.
        self.config_left_on_hub = config is None and arguments.gaudi_config_name is not None
        self.config = self._checked(config or default_config())

    def plan(self, arguments: Any, config: GaudiConfig, earlier: Plan | None = None) -> Plan:
        host, options = read_host(), read_options(arguments)
        plan: Plan = arguments.gaudi_plan
        if earlier and earlier.mode != plan.mode:  # The model failed to compile.
            plan = earlier
        elif earlier:
            plan = replace(plan, replacements=earlier.replacements)
        if plan.device == "hpu" and host.loaded_mode != plan.sdk_mode:
            raise GaudiError(
                "These arguments were planned in another process, for a Gaudi in "
                f"{plan.mode} mode. Plan them anew with dataclasses.replace(args)."
            )
        if self.own_optimizer:
            options = replace(options, chosen_optimizer="the trainer's own optimizer")
        config = self._checked(config)
        given = config if self._config_given or config != default_config() else None
        plan = revise_plan(plan, options, given, host)
        if plan.device == "hpu" and self._precision not in (None, plan.mixed_precision):
            raise GaudiError(
                "The precision was changed after the trainer was made, which is too late. Set "
                "--bf16 or use_torch_autocast before making it."
            )
        self._precision = plan.mixed_precision
        _require_a_card_with_the_precision(arguments, plan)
        self.report(list(plan.notices))
        return plan

    def prepare(self, model: Any, arguments: Any, plan: Plan) -> Plan:
        attention = arguments.attn_implementation
        with kernel_settings(KernelSettings.of(arguments.flash_attention_recompute, arguments)):
            plan, notices = prepare_model(model, plan, attention, arguments.skip_replacements or ())
        self.report(notices)
        in_use = [inner.config._attn_implementation for inner in stock_models(model)]
        if attention not in (None, FUSED_ATTENTION, *in_use):
            notice = (
                f"--attn_implementation {attention} has no effect: {type(model).__name__} can't "
                "change its attention once it is built. Pass it to from_pretrained()."
            )
            self.report([notice])
        return plan

    def speed_flags(
        self, asked: SpeedFlags, arguments: Any, plan: Plan, model: Any, generates: bool
    ) -> SpeedFlags:
        """What takes effect of `asked`, for a prepared model."""
        parts = list(model.modules())
        run = Run(
            processes=arguments.world_size,
            generates=generates,
            fused_attention=uses_fused_attention(model),
            splits_sequences=arguments.context_parallel_size > 1,
            zero3=getattr(arguments.deepspeed_plugin, "zero_stage", None) == 3,
            recomputes=recomputes(arguments)
            or any(getattr(part, "gradient_checkpointing", False) for part in parts),
        )
        flags, notices = effective_flags(asked, plan, read_options(arguments), run)
        self.report(notices)
        return flags

    def report_unused_flags(self, arguments: Any) -> None:
        if arguments.logging_nan_inf_filter:
            self.report([_NO_FILTER])
        changed = [
            name for name, was in self._early_flags.items() if getattr(arguments, name) != was
        ]
        if changed:
            flags = ", ".join(f"--{name}" for name in changed)
            self.report(
                [f"The trainer was made before {flags} changed, to no effect. Set each earlier."]
            )

    def report(self, notices: list[str]) -> None:
        """Report those that the user has not heard yet."""
        if notices:
            report([notice for notice in notices if notice not in self._reported], self._strict)
            self._reported.update(notices)

    def _checked(self, config: GaudiConfig) -> GaudiConfig:
        duplicate, notices = checked_copy(config)
        self.report(notices)
        return duplicate


def accelerator_args(built: dict[str, Any], args: Any, plan: Plan, model: Any) -> dict[str, Any]:
    """Adds to what the Trainer `built` for its accelerator."""
    if plan.device == "hpu" and not args.deepspeed:
        # The Gaudi config can turn bf16 on by itself, and fp8 layers work within bf16.
        built["mixed_precision"] = "bf16" if plan.uses_fp8 else plan.mixed_precision
    unset = given_value(args, "ddp_find_unused_parameters") is None
    if unset and may_leave_weights_unused(model) and not _recomputes_reentrantly(args, plan, model):
        for handler in built["kwargs_handlers"]:
            if isinstance(handler, DistributedDataParallelKwargs):
                handler.find_unused_parameters = True
    if args.non_blocking_data_copy:
        built["dataloader_config"].non_blocking = True
    if plan.mode == "compile" and args.compile_dynamic is not None:
        built["dynamo_plugin"].dynamic = args.compile_dynamic
    elif compiling.is_on(plan) and args.shape_buckets and built["dynamo_plugin"].dynamic is None:
        built["dynamo_plugin"].dynamic = False
    if plan.mode == "compile" and args.use_regional_compilation:
        built["dynamo_plugin"].use_regional_compilation = True
    return built


def _require_a_card_with_the_precision(arguments: Any, plan: Plan) -> None:
    precision = "fp16_full_eval" if arguments.fp16_full_eval else plan.mixed_precision
    if plan.device == "hpu" and precision.startswith("fp") and is_habana_gaudi1():
        raise GaudiError(f"--{precision} needs a Gaudi 2 or later. This card has --bf16 only.")


def _recomputes_reentrantly(args: Any, plan: Plan, model: Any) -> bool:
    """DDP's search for unused weights can't see into such a layer, and then fails."""
    settings = [settings_of(function) for _, function in checkpointed_layers(model)]
    if recomputes(args):
        names = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
        settings += [getattr(args, name, None) or {} for name in names]
    return any(plan.uses_fp8 or setting.get("use_reentrant") for setting in settings)
