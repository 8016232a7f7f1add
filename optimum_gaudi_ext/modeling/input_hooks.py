"""Keeps the hook that gradient checkpointing puts on the embeddings from piling up.

TRL turns checkpointing off and on in each step, and each new hook compiles the model again.
"""

from contextlib import ExitStack
from typing import Any

from optimum_gaudi_ext.modeling.introspection import stock_model
from optimum_gaudi_ext.runtime.attributes import swapped


def input_hooks_kept(model: Any) -> ExitStack:
    stack, inner = ExitStack(), stock_model(model)
    if inner is not None and vars(inner).get("_require_grads_hooks"):
        for name in ("enable_input_require_grads", "disable_input_require_grads"):
            stack.enter_context(swapped(inner, name, _nothing))
    return stack


def _nothing() -> None:
    pass
