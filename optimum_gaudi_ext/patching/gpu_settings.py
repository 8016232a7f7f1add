"""Settings that were written for a GPU, and what a Gaudi has in their place."""

import atexit
import re
from typing import Any

from optimum_gaudi_ext.patching import flags
from optimum_gaudi_ext.planning.messages import report

ATTENTION = "the SDK's fused attention, where the model can take it"
_ADAMW = "AdamW with 32-bit state, fused where it can be"
# By field: what takes its place once it is set, in code and in words.
_SWITCHES = {
    "tf32": (None, "fp32"),
    "use_liger_kernel": (False, "the SDK's kernels, and a chunked loss"),
    "activation_offloading": (False, "activations on the card"),
    "use_transformers_paged": (False, "generate() with a static cache"),
    "use_transformers_continuous_batching": (False, "generate() with a static cache"),
}
_replaced: dict[str, str] = {}
_default_optimizer: dict[str, str] = {}  # It may not have been asked for, so it is no notice alone.
_said: set[str] = set()
_is_late = False  # Whether the moment for the one notice has passed.


def note(setting: str, instead: str) -> None:
    _replaced[setting] = instead


def note_at_any_time(setting: str, instead: str) -> None:
    """The program may never build a trainer, or have built it by now."""
    note(setting, instead)
    if (strict := flags.given().get("gaudi_strict", False)) or _is_late:
        give_notice(strict)
    atexit.register(give_notice)


def give_notice(strict: bool = False) -> None:
    """Once the model has loaded, so that one lists them all."""
    global _is_late
    _is_late = True
    if _replaced.keys() - _said:
        new = {k: v for k, v in (_replaced | _default_optimizer).items() if k not in _said}
        _said.update(new)
        listed = ", ".join(f"{setting} (by {instead})" for setting, instead in new.items())
        report([f"Settings for a GPU were replaced: {listed}."], strict)


def is_for_a_gpu(attention: object) -> bool:
    """FlashAttention in any form, such as a kernel of the Hub, and FlexAttention."""
    return isinstance(attention, str) and bool(re.search("flash|flex_attention|/", attention))


def replace_in(arguments: Any) -> None:
    for name, (value, instead) in _SWITCHES.items():
        if getattr(arguments, name, None):
            setattr(arguments, name, value)
            note(name, instead)
    if arguments.ddp_backend == "nccl":
        arguments.ddp_backend = None
        note("ddp_backend=nccl", "hccl")
    if mode := arguments.torch_compile_mode:  # Each is a setting of Inductor.
        arguments.torch_compile, arguments.torch_compile_mode = True, None
        note(f"torch_compile_mode={mode}", "the SDK's compiler as it is")


def optimizer_for(optim: Any, default: Any) -> str | None:
    """`None` leaves the choice of an AdamW to the plan."""
    name, default = (str(getattr(one, "value", one)) for one in (optim, default))
    plain = re.sub(r"^paged_|_(bnb|apex|npu|xla|fused|\d+bit)", "", name)
    plain = "lion_32bit" if plain == "lion" else plain
    is_adamw = plain in ("adamw", "adamw_torch")
    if plain != name:
        noted = _default_optimizer if name == default else _replaced
        noted[f"optim={name}"] = _ADAMW if is_adamw else plain
    return None if is_adamw and (plain != name or name == default) else plain


def replace_in_optimizer(optimizer: Any) -> None:
    """One that the program has built, and that has taken no step."""
    name = type(optimizer).__name__
    if fused := [group for group in optimizer.param_groups if group.get("fused")]:
        for group in fused:
            group["fused"] = None  # A card would hand that operator to the CPU.
        note_at_any_time(f"{name}(fused=True)", "its plain form")
    if hasattr(optimizer, "is_paged") and (optimizer.is_paged or optimizer.args.optim_bits == 8):
        optimizer.is_paged, optimizer.args.optim_bits = False, 32
        note_at_any_time(f"bitsandbytes' {name}", "its form with 32-bit state")
