"""The plan: every decision about a run, each with its reason. Made by pure functions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from optimum_gaudi_ext.planning import config_file
from optimum_gaudi_ext.planning.config import GaudiConfig, default_config, fill_from_file
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.device import decide_device, must_force_cpu, wants_cpu
from optimum_gaudi_ext.planning.fused import decide_fused_adam, decide_fused_clip_norm
from optimum_gaudi_ext.planning.inputs import Host, Mode, OpLists, Options, SdkMode
from optimum_gaudi_ext.planning.mode import decide_compile_backend, decide_mode, decide_sdk_mode
from optimum_gaudi_ext.planning.precision import (
    decide_autocast_ops,
    decide_precision,
    decide_weights,
)
from optimum_gaudi_ext.planning.unused import off_hpu_notice, set_aside_notice


@dataclass(frozen=True)
class Plan:
    """Every field needs a default, so that a plan stored by an earlier release still opens."""

    device: str = "cpu"
    mode: Mode = "eager"
    compile_backend: str | None = None
    mixed_precision: str = "no"
    trained_weights: str = "as loaded"
    autocast_ops: OpLists = OpLists()
    fused_adam: bool = False
    fused_clip_norm: bool = False

    sdk_mode: SdkMode | None = None  # None leaves the SDK alone.
    max_ops_per_graph: int | None = None
    force_cpu: bool = False
    gaudi_defaults: bool = False
    reasons: tuple[tuple[str, str], ...] = ()
    notices: tuple[str, ...] = ()
    # Once a model is prepared: each replacement's name, whether it was applied, and why.
    replacements: tuple[tuple[str, bool, str], ...] = ()

    @property
    def uses_fp8(self) -> bool:
        return self.device == "hpu" and self.mixed_precision == "fp8"

    def __str__(self) -> str:
        entries = [(name, _shown(getattr(self, name)), reason) for name, reason in self.reasons]
        entries += [(name, _shown(applied), why) for name, applied, why in self.replacements]
        widths = [max((len(entry[column]) for entry in entries), default=0) for column in (0, 1)]
        lines = [
            f"  {name:{widths[0]}}  {value:{widths[1]}}  {why}" for name, value, why in entries
        ]
        return "\n".join(["Gaudi plan", *lines])


def plan_to_data(plan: Plan) -> dict[str, Any]:
    return asdict(plan)


def plan_from_data(data: Mapping[str, Any]) -> Plan:
    known = {field.name: data[field.name] for field in fields(Plan) if field.name in data}
    return Plan(**{**known, "autocast_ops": OpLists(**data["autocast_ops"])})


def named_config(options: Options, host: Host) -> tuple[GaudiConfig | None, list[str]]:
    name = options.gaudi_config_name
    if name is None or (
        config_file.is_hub_name(name) and decide_device(options, host).value != "hpu"
    ):
        return None, []
    config = GaudiConfig()
    return config, fill_from_file(config, config_file.locate(name))


def make_plan(options: Options, config: GaudiConfig | None, host: Host) -> Plan:
    """Decide everything. `config` is None if the user gave none, or it was not downloaded."""
    device = decide_device(options, host)
    mode = decide_mode(options, host, device.value)
    plan = _with_decisions(
        Plan(
            sdk_mode=_sdk_mode(options, host, device.value, mode.value),
            # As in optimum-habana's 70B command. A long graph holds every layer that it gathers.
            max_ops_per_graph=10 if options.zero3 and mode.value == "lazy" else None,
            force_cpu=must_force_cpu(options, host, device.value),
            gaudi_defaults=device.value == "hpu" or bool(options.use_habana),
        ),
        # Off the HPU, the fallback's notice also names what goes unused: one warning in all.
        device=replace(device, notice=off_hpu_notice(device, options, config)),
        mode=mode,
        compile_backend=decide_compile_backend(options, device.value),
    )
    return _with_config(plan, options, config, host)


def revise_plan(plan: Plan, options: Options, config: GaudiConfig | None, host: Host) -> Plan:
    """Redo what depends on the config, which can arrive as late as the trainer."""
    if not plan.notices:  # Off the HPU, one warning is enough.
        notice = off_hpu_notice(Decision(plan.device, ""), options, config)
        plan = replace(plan, notices=(notice,) if notice else ())
    return _with_config(plan, options, config, host)


def _with_config(plan: Plan, options: Options, given: GaudiConfig | None, host: Host) -> Plan:
    config = given or default_config()
    adam = decide_fused_adam(options, config, plan.device)
    clip_norm = decide_fused_clip_norm(options, config, plan.device)
    if given and plan.device == "hpu":
        clip_norm = replace(clip_norm, notice=set_aside_notice(options, given, adam, clip_norm))
    precision = decide_precision(options, config, plan.device)
    return _with_decisions(
        plan,
        mixed_precision=precision,
        trained_weights=decide_weights(options, precision.value, plan.device),
        autocast_ops=decide_autocast_ops(options, config, host, plan.device),
        fused_adam=adam,
        fused_clip_norm=clip_norm,
    )


def _with_decisions(plan: Plan, **decisions: Decision[Any]) -> Plan:
    reasons = dict(plan.reasons) | {name: made.reason for name, made in decisions.items()}
    notices = (*plan.notices, *(made.notice for made in decisions.values() if made.notice))
    return replace(
        plan,
        **{name: made.value for name, made in decisions.items()},
        reasons=tuple(reasons.items()),
        notices=tuple(dict.fromkeys(notices)),
    )


def _sdk_mode(options: Options, host: Host, device: str, mode: Mode) -> SdkMode | None:
    if device == "hpu":
        return "lazy" if mode == "lazy" else "eager"
    if host.sdk_installed and not wants_cpu(options, host):
        return decide_sdk_mode(None, host).value  # Only the loaded SDK knows if there is a card.
    return None


def _shown(value: object) -> str:
    if isinstance(value, OpLists):
        lists = {"bf16": value.bf16, "fp32": value.fp32}
        sizes = [f"{len(ops)} {name}" for name, ops in lists.items() if ops is not None]
        return ", ".join(sizes) or "not declared"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)
