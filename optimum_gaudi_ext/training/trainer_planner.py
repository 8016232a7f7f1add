"""Revises the arguments' plan with what only the trainer knows: its config and its optimizer."""

from dataclasses import replace
from typing import Any

from optimum_gaudi_ext.planning.config import GaudiConfig, checked_copy, default_config, restored
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.plan import Plan, revise_plan
from optimum_gaudi_ext.runtime.host import read_host
from optimum_gaudi_ext.training.options import read_options
from optimum_gaudi_ext.training.unbuilt import check_unbuilt


class TrainerPlanner:
    def __init__(self, arguments: Any, config: object, own_optimizer: bool) -> None:
        self._strict = arguments.gaudi_strict
        self._reported = set(arguments.gaudi_plan.notices)
        self._own_optimizer = own_optimizer
        self._precision: str | None = None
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
        self.report([*plan.notices, *check_unbuilt(arguments, config, plan)])
        return plan

    def report(self, notices: list[str]) -> None:
        """Report those that the user has not heard yet."""
        report([notice for notice in notices if notice not in self._reported], self._strict)
        self._reported.update(notices)

    def _checked(self, config: GaudiConfig) -> GaudiConfig:
        duplicate, notices = checked_copy(config)
        self.report(notices)
        return duplicate
