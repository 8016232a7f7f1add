"""Names the settings that a plan goes without, in one notice rather than one each."""

from optimum_gaudi_ext.planning.config import OP_LISTS, SWITCHES, GaudiConfig
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Options


def off_hpu_notice(
    device: Decision[str], options: Options, config: GaudiConfig | None
) -> str | None:
    if device.value == "hpu":
        return None
    name = options.gaudi_config_name
    unused: dict[str, object] = {
        "--use_habana": options.use_habana and not device.notice,
        "--use_lazy_mode": options.use_lazy_mode,
        "--torch_compile_backend hpu_backend": options.compile_backend == "hpu_backend",
        "--ddp_backend hccl": options.use_habana and options.ddp_backend == "hccl",
        f"the Gaudi config {name} (no local file, and not downloaded)": name and not config,
    }
    for key in (*SWITCHES, *OP_LISTS):
        unused[f"{key} of the Gaudi config"] = config and getattr(config, key)
    if not (names := [setting for setting, given in unused.items() if given]):
        return device.notice
    listing = f"Off the HPU these have no effect: {', '.join(names)}."
    if device.notice:
        return f"{device.notice} {listing}"
    return f"This runs on {device.value}, not on a Gaudi. {listing} Drop them, or use a Gaudi."


def set_aside_notice(
    options: Options, config: GaudiConfig, adam: Decision[bool], clip_norm: Decision[bool]
) -> str | None:
    """What the user's own config asks for on the HPU, but a flag overrules."""
    overruled = {}
    if not adam.value:
        overruled["use_fused_adam"] = adam.reason
    if not clip_norm.value and options.clips_gradients:
        overruled["use_fused_clip_norm"] = clip_norm.reason
    if options.deepspeed or options.mixed_precision == "fp16":
        reason = "DeepSpeed handles precision" if options.deepspeed else "--fp16 wins"
        overruled |= dict.fromkeys(("use_torch_autocast", *OP_LISTS), reason)
    if not (names := [f"{key} ({why})" for key, why in overruled.items() if getattr(config, key)]):
        return None
    return (
        f"Set aside from the Gaudi config: {'; '.join(names)}. Take these keys out of the config, "
        "or drop what overrules them."
    )
