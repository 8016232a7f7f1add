"""What a trainer does around a compiled forward pass, as hooks for a hand-written loop.

They are on the outermost wrapper, and so are not compiled. They hold no accelerator, which would
be copied and pickled with the model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import torch

from optimum_gaudi_ext.modeling import compiling
from optimum_gaudi_ext.modeling.introspection import has_stock_forward, shifts_labels

_listeners: WeakKeyDictionary[Any, WeakMethod[Callable[[], None]]] = WeakKeyDictionary()
_calls: list[ExitStack] = []  # The innermost last.


def watch(wrapped: torch.nn.Module, after_inference: Callable[[], None]) -> None:
    """Catches failures to compile. The method is called where no backward pass will follow."""
    _listeners[wrapped] = WeakMethod(after_inference)
    if _before not in wrapped._forward_pre_hooks.values():
        wrapped.register_forward_pre_hook(_before)
        wrapped.register_forward_hook(_after, always_call=True)


def _before(wrapped: Any, _: Any) -> None:
    if not torch.compiler.is_compiling() and wrapped in _listeners:
        _calls.append(compiling.catch_failures())


def _after(wrapped: Any, _: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and wrapped in _listeners and _calls:
        _calls.pop().close()
        if output is not None and not torch.is_grad_enabled() and (tell := _listeners[wrapped]()):
            tell()


def keep_blocks_alike(wrapped: torch.nn.Module, model: torch.nn.Module) -> None:
    """A block that fills a cache does so at its own index, so each would get its own graph."""
    is_decoder = shifts_labels(model) and has_stock_forward(model)
    if is_decoder and _without_a_cache not in wrapped._forward_pre_hooks.values():
        wrapped.register_forward_pre_hook(_without_a_cache, with_kwargs=True)


def _without_a_cache(wrapped: Any, positional: Any, call: dict[str, Any]) -> Any:
    is_for_a_loss = wrapped.training or "labels" in call
    has_one = any(call.get(name) is not None for name in ("cache", "past_key_values"))
    return (positional, {"use_cache": False, **call}) if is_for_a_loss and not has_one else None
