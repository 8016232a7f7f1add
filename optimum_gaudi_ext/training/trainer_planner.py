"""Revises the arguments' plan with what only the trainer knows: its config and its optimizer."""

from dataclasses import fields, replace
from typing import Any

from transformers.utils.import_utils import is_habana_gaudi1

from optimum_gaudi_ext.planning.config import GaudiConfig, checked_copy, default_config, restored
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.plan import Plan, revise_plan
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION, Run, Speed, settle_speed
from optimum_gaudi_ext.runtime.host import read_host
from optimum_gaudi_ext.training.models import can_fuse_attention
from optimum_gaudi_ext.training.options import read_options, recomputes

_READ_EARLY = (
    *(field.name for field in fields(Speed)),
    *("use_hpu_graphs", "non_blocking_data_copy", "context_parallel_size"),
    *("throughput_warmup_steps", "adjust_throughput"),
)


class TrainerPlanner:
    def __init__(self, arguments: Any, config: object, own_optimizer: bool) -> None:
        self._strict = arguments.gaudi_strict
        self._reported = set(arguments.gaudi_plan.notices)
        self._own_optimizer = own_optimizer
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

    def plan(self, arguments: Any, config: GaudiConfig) -> Plan:
        host, options = read_host(), read_options(arguments)
        plan: Plan = arguments.gaudi_plan
        if plan.device == "hpu" and host.loaded_mode != plan.sdk_mode:
            raise GaudiError(
                "These arguments were planned in another process, for a Gaudi in "
                f"{plan.mode} mode. Plan them anew with dataclasses.replace(args)."
            )
        if self._own_optimizer:
            options = replace(options, chosen_optimizer="the optimizer given to the trainer")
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

    def speed(
        self, arguments: Any, plan: Plan, model: Any, generates: bool, asked: Speed | None = None
    ) -> Speed:
        """What takes effect of the flags, or of `asked`."""
        if asked is None:
            given = {field.name: getattr(arguments, field.name) for field in fields(Speed)}
            given["use_hpu_graphs_for_inference"] |= arguments.use_hpu_graphs
            asked = Speed(**{name: value for name, value in given.items() if value is not None})
        options = read_options(arguments)
        run = Run(
            processes=arguments.world_size,
            generates=generates,
            model_can_fuse=can_fuse_attention(model, asked.attn_implementation == FUSED_ATTENTION),
            splits_sequences=arguments.context_parallel_size > 1,
            zero3=getattr(arguments.deepspeed_plugin, "zero_stage", None) == 3,
            recomputes=recomputes(arguments)
            or any(getattr(part, "gradient_checkpointing", False) for part in model.modules()),
        )
        speed, notices = settle_speed(asked, plan, options, run)
        self.report(notices)
        return speed

    def report_late_flags(self, arguments: Any) -> None:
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
        report([notice for notice in notices if notice not in self._reported], self._strict)
        self._reported.update(notices)

    def report_anew(self, notices: list[str]) -> None:
        """For what is news each time that it happens."""
        report(notices, self._strict)

    def _checked(self, config: GaudiConfig) -> GaudiConfig:
        duplicate, notices = checked_copy(config)
        self.report(notices)
        return duplicate


def _require_a_card_with_the_precision(arguments: Any, plan: Plan) -> None:
    precision = "fp16_full_eval" if arguments.fp16_full_eval else plan.mixed_precision
    if plan.device == "hpu" and precision.startswith("fp") and is_habana_gaudi1():
        raise GaudiError(f"--{precision} needs a Gaudi 2 or later. This card has --bf16 only.")
