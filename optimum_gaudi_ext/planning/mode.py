"""Lazy, eager or compile."""

from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Host, Mode, Options, SdkMode
from optimum_gaudi_ext.planning.messages import GaudiError

LAZY_MODE_VARIABLE = "PT_HPU_LAZY_MODE"
VARIABLE_VALUES: dict[SdkMode, str] = {"lazy": "1", "eager": "0"}
LOAD_ORDER_FIXES = (
    "Start the script with `gaudi-ext run script.py`, or make "
    "`from optimum_gaudi_ext import GaudiTrainingArguments  # isort: skip` its first import; and "
    "build the arguments before anything that looks for the HPU, such as set_seed()."
)
_FIRST_EAGER_RELEASE = (1, 21)


def decide_mode(options: Options, host: Host, device: str) -> Decision[Mode]:
    if device != "hpu":
        if options.torch_compile:
            return Decision("compile", "--torch_compile")
        return Decision("eager", "there is no lazy mode off the HPU")
    if options.torch_compile:
        return _compile_mode(options, host)
    mode = decide_sdk_mode(options.use_lazy_mode, host)
    if options.fsdp and mode.value == "lazy":
        raise GaudiError(
            f"FSDP does not work in lazy mode ({mode.reason}). Pass --use_lazy_mode False or "
            f"--torch_compile, with {LAZY_MODE_VARIABLE} unset; or shard with DeepSpeed ZeRO-3."
        )
    return mode


def decide_sdk_mode(use_lazy_mode: bool | None, host: Host) -> Decision[SdkMode]:
    flag: SdkMode | None = None if use_lazy_mode is None else "lazy" if use_lazy_mode else "eager"
    flag_text = "--use_lazy_mode" if use_lazy_mode else "--use_lazy_mode False"
    if host.loaded_mode:
        return _loaded_mode(host.loaded_mode, flag, flag_text, host)
    if exported := _exported_mode(host):
        setting = f"{LAZY_MODE_VARIABLE}={host.lazy_mode_variable}"
        notice = (
            f"{flag_text} was given, but {setting} is set and wins, so this runs in {exported} "
            "mode. Unset the variable to let the flag decide."
        )
        return Decision(exported, f"{setting} is set", None if flag in (None, exported) else notice)
    if flag:
        return Decision(flag, flag_text)
    if host.sdk_version and host.sdk_version < _FIRST_EAGER_RELEASE:
        return Decision("lazy", "the default of SDK releases before 1.21")
    return Decision("eager", "the SDK's default")


def decide_compile_backend(options: Options, device: str) -> Decision[str | None]:
    if not options.torch_compile:
        return Decision(None, "compiling was not asked for")
    if device != "hpu" and options.compile_backend in (None, "hpu_backend"):
        return Decision("inductor", "torch's default, off the HPU")
    if device == "hpu" and options.compile_backend not in (None, "hpu_backend", "eager"):
        notice = f"The HPU has no backend {options.compile_backend}, so this uses hpu_backend."
        return Decision("hpu_backend", "the SDK's only compiler", f"{notice} Name that, or none.")
    if options.compile_backend:
        return Decision(options.compile_backend, "named by --torch_compile_backend")
    return Decision("hpu_backend", "the SDK's own compiler")


def _exported_mode(host: Host) -> SdkMode | None:
    if host.lazy_mode_variable is None:
        return None
    for mode, value in VARIABLE_VALUES.items():
        if host.lazy_mode_variable == value:
            return mode
    raise GaudiError(
        f"{LAZY_MODE_VARIABLE}={host.lazy_mode_variable!r} is set, and parts of the SDK read that "
        "differently. Set it to 1 for lazy mode or 0 for eager mode, or unset it."
    )


def _loaded_mode(
    loaded: SdkMode, flag: SdkMode | None, flag_text: str, host: Host
) -> Decision[SdkMode]:
    reason = f"the SDK was already loaded in {loaded} mode"
    other: SdkMode = "eager" if loaded == "lazy" else "lazy"
    setting = f"{LAZY_MODE_VARIABLE}={VARIABLE_VALUES[other]}"
    if flag == other:
        asker = flag_text
    elif flag is None and host.lazy_mode_variable == VARIABLE_VALUES[other]:
        asker = setting
    else:
        return Decision(loaded, reason)
    notice = (
        f"{asker} asks for {other} mode, but {reason}, which lasts as long as the process. "
        f"Export {setting} before Python starts, or let the flag decide: {LOAD_ORDER_FIXES}"
    )
    return Decision(loaded, reason, notice)


def _compile_mode(options: Options, host: Host) -> Decision[Mode]:
    if host.loaded_mode == "lazy":
        raise GaudiError(
            "--torch_compile needs the SDK's eager mode, but the SDK is already loaded in lazy "
            f"mode ({LAZY_MODE_VARIABLE}=1). Compile in a new process with that variable unset, "
            "or drop --torch_compile to train in lazy mode."
        )
    if _exported_mode(host) == "lazy":
        raise GaudiError(
            f"--torch_compile needs the SDK's eager mode, but {LAZY_MODE_VARIABLE}=1 is set in the "
            "environment. Unset the variable to compile, or drop --torch_compile to train in lazy "
            "mode."
        )
    notice = (
        "--use_lazy_mode and --torch_compile exclude each other, and this run compiles. "
        "Drop one of the two."
    )
    return Decision("compile", "--torch_compile", notice if options.use_lazy_mode else None)
