"""Whether a user's own code runs within a model. It may look at what the stock code ignores."""

from collections.abc import Iterable
from typing import Any

from optimum_gaudi_ext.modeling.walks import modules_of

# In lazy mode the SDK hooks each module that gets a parent, to name its operators.
_LIBRARIES = (
    *("accelerate.", "bitsandbytes.", "deepspeed.", "habana_frameworks.", "optimum_gaudi_ext."),
    *("peft.", "torch.distributed.", "transformers."),
)


def any_is_own(functions: Iterable[Any]) -> bool:
    sources = (getattr(getattr(one, "func", one), "__module__", None) or "" for one in functions)
    return not all(source.startswith(_LIBRARIES) for source in sources)


def runs_own_code(model: Any) -> bool:
    """As a layer's class, its hook or its `forward`."""
    for module in modules_of(model):
        held = vars(module)
        forwards = [held[name] for name in ("forward", "_original_forward") if name in held]
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        is_known = type(module).__module__.startswith(("torch.nn.", *_LIBRARIES))
        if not is_known or any_is_own((*forwards, *hooks)):
            return True
    return False
