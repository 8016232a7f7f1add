"""The mode of a job on a Gaudi: compile mode, unless something calls for another."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Host, Mode, Options
from optimum_gaudi_ext.planning.mode import VARIABLE_VALUES, decide_sdk_mode
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import GRAPH_FLAGS
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.options import read_options

_LAZY_FLAGS = (*GRAPH_FLAGS, "use_hpu_graphs", "pipelining_fwd_bwd")
_NOT_COMPILED = {
    **dict.fromkeys(("torch_compile_backend", "torch_compile_mode", "torchdynamo")),
    **dict.fromkeys(("use_regional_compilation", "use_compiled_autograd"), False),
    **dict.fromkeys(("torch_compile", "compile_from_sec_iteration"), False),
    "compile_dynamic": None,
}
_FELL_BACK: Decision[Mode] = Decision("eager", "the model failed to compile earlier in this run")


@dataclass(frozen=True)
class History:
    """Of the run that is resumed, at its checkpoint."""

    mode: Mode | None  # Earlier releases did not record it, and compiled only if asked to.
    fell_back: bool


def choose_mode(
    request: GaudiTrainingArguments,
    given: Collection[str],
    host: Host,
    history: History | None = None,
) -> Decision[Mode] | None:
    """None where the flags and the host decide, as they do for any `GaudiTrainingArguments`."""
    with as_flag_errors():
        options = read_options(request)
    variable = host.lazy_mode_variable
    is_lazy = host.loaded_mode == "lazy" or variable not in (None, VARIABLE_VALUES["eager"])
    if is_lazy or options.use_lazy_mode:
        return None
    if history and history.fell_back:
        return _FELL_BACK
    if options.torch_compile or options.use_lazy_mode is False:
        return None
    if "torch_compile" in given:
        return Decision("eager", "--torch_compile False")
    if history and history.mode and not (history.mode == "lazy" and variable):
        return Decision(history.mode, "a resumed run keeps its mode")
    if variable and not host.loaded_mode:  # Loading the SDK sets it too.
        return None
    usual = decide_sdk_mode(None, host).value
    if history:
        return Decision(usual, "this run was begun without compiling")
    if name := next((name for name in _LAZY_FLAGS if getattr(request, name)), None):
        return Decision(usual, f"--{name} does not go with compile mode")
    if hindrance := _hindrance(request, options):
        return Decision("eager", f"{hindrance}; --torch_compile compiles all the same")
    return Decision("compile", "train's default on a Gaudi; --torch_compile False turns it off")


def _hindrance(request: GaudiTrainingArguments, options: Options) -> str | None:
    if options.zero3:
        return "ZeRO-3 breaks the graph at each layer that it gathers"
    if options.fp8:
        return "Intel's fp8 layers compile only with settings of their own"
    if request.context_parallel_size > 1:
        return "context parallelism breaks the graph at each attention"
    return None


def mode_flags(mode: Decision[Mode] | None) -> dict[str, Any]:
    """The values of the flags that ask for it."""
    if mode is None:
        return {}
    if mode.value == "compile":
        return {"torch_compile": True}
    return {"use_lazy_mode": mode.value == "lazy", **(_NOT_COMPILED if mode is _FELL_BACK else {})}


def explained(plan: Plan, mode: Decision[Mode] | None) -> Plan:
    """With our reason, in place of a flag that the user never gave."""
    if mode is None or mode.value != plan.mode:
        return plan
    reasons = {"mode": mode.reason}
    if mode.value != "compile":
        reasons["compile_backend"] = "nothing is compiled"
    return replace(plan, reasons=tuple((dict(plan.reasons) | reasons).items()))
