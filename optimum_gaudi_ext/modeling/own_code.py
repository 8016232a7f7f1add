"""Whether a user's own code runs within a model. It may look at what the stock code ignores."""

import functools
from collections.abc import Iterable
from typing import Any

from optimum_gaudi_ext.modeling.walks import modules_of

# In lazy mode the SDK hooks each module that gets a parent, to name its operators.
_LIBRARIES = (
    *("accelerate.", "bitsandbytes.", "deepspeed.", "habana_frameworks.", "optimum_gaudi_ext."),
    *("peft.", "torch.distributed.", "transformers."),
)
_LAYERS = ("torch.nn.", *_LIBRARIES)


def any_is_own(functions: Iterable[Any]) -> bool:
    return not all(home.startswith(_LIBRARIES) for home in set(map(home_of, functions)))


def home_of(function: Any) -> str:
    """The name of the module that defines it."""
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__module__", None) or ""


def runs_own_code(model: Any) -> bool:
    """As a layer's class, its hook or its `forward`."""
    modules = modules_of(model)
    if not all(kind.__module__.startswith(_LAYERS) for kind in set(map(type, modules))):
        return True
    functions: list[Any] = []
    for held in map(vars, modules):  # Each step asks, and most layers have none of these.
        if "forward" in held:
            functions += (held[name] for name in ("forward", "_original_forward") if name in held)
        if held["_forward_pre_hooks"] or held["_forward_hooks"]:
            functions += (*held["_forward_pre_hooks"].values(), *held["_forward_hooks"].values())
    return any_is_own(functions)
