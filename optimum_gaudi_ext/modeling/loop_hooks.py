"""What a trainer does around a forward pass, as hooks for a hand-written loop.

They are on the outermost wrapper, and so are not compiled. They hold no accelerator, which would
be copied with the model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import torch

from optimum_gaudi_ext.modeling import chunked_loss, compiling, packing, pickling
from optimum_gaudi_ext.modeling.deferred_logits import with_deferred_logits
from optimum_gaudi_ext.modeling.introspection import (
    has_stock_forward,
    outermost_stock_model,
    shifts_labels,
)
from optimum_gaudi_ext.runtime import card, sdk
from optimum_gaudi_ext.runtime.attributes import swapped

_listeners: WeakKeyDictionary[Any, WeakMethod[Callable[[], None]]] = WeakKeyDictionary()
_calls: list[ExitStack] = []  # The innermost last.


def catch_failures(wrapped: torch.nn.Module, after_inference: Callable[[], None]) -> None:
    """To compile. The method is called where no backward pass will follow."""
    _listeners[wrapped] = WeakMethod(after_inference)
    _hook(wrapped)


def keep_blocks_alike(wrapped: torch.nn.Module, model: torch.nn.Module) -> None:
    """A block that fills a cache does so at its own index, so each would get its own graph."""
    _hook(wrapped)["_gaudi_drops_the_cache"] = shifts_labels(model) and has_stock_forward(model)


def keep_records_apart(wrapped: torch.nn.Module, is_sharded: bool) -> None:
    if outermost_stock_model(wrapped) is not None:
        _hook(wrapped)["_gaudi_is_sharded"] = is_sharded


def defer_logits(wrapped: torch.nn.Module) -> None:
    _hook(wrapped)["_gaudi_defers_logits"] = True


def cut_after_inference(model: torch.nn.Module) -> None:
    """With no backward pass to end it, a whole validation would be one lazy graph."""
    if _cut not in model._forward_hooks.values():
        model.register_forward_hook(_cut)


def _cut(*_: Any) -> None:
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        card.mark_step()


def _hook(wrapped: torch.nn.Module) -> dict[str, Any]:
    if _before not in wrapped._forward_pre_hooks.values():
        wrapped.register_forward_pre_hook(_before, with_kwargs=True)
        wrapped.register_forward_hook(_after, prepend=True, always_call=True)
        pickling.as_stock([wrapped])
    return vars(wrapped)


def _before(wrapped: Any, positional: Any, batch: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():  # The user has compiled it once more.
        return None
    _calls.append(call := ExitStack())
    if wrapped in _listeners:
        call.enter_context(compiling.catch_failures())
    if vars(wrapped).get("_gaudi_defers_logits") and batch.get("labels") is not None:
        model = getattr(wrapped, "_orig_mod", wrapped)
        model = getattr(model, "module", model)  # Below DDP or DeepSpeed.
        cuts_graphs = sdk.loaded_mode() == "lazy"
        call.enter_context(chunked_loss.logits_unneeded(model, wrapped, cuts_graphs, True))
    if any(batch.get(name) is not None for name in ("cache", "past_key_values")):
        return None
    learns = wrapped.training or "labels" in batch
    named = {"input_ids": positional[0], **batch} if positional else batch
    if packing.may_be_packed(named) and _must_find_records(wrapped, named, learns):
        config = outermost_stock_model(wrapped).config.get_text_config()
        call.enter_context(swapped(config, "use_cache", False))
        return positional, batch | {"use_cache": False} if "use_cache" in batch else batch
    if learns and vars(wrapped).get("_gaudi_drops_the_cache"):
        return positional, {"use_cache": False, **batch}
    return None


def _must_find_records(wrapped: Any, batch: dict[str, Any], learns: bool) -> bool:
    """A model does so only if it has no cache, which an inference may be for."""
    if (is_sharded := vars(wrapped).get("_gaudi_is_sharded")) is None:
        return False
    if not shifts_labels(model := outermost_stock_model(wrapped)):
        packing.check_encoder(model, batch)
        return False
    with swapped(wrapped, "_gaudi_is_sharded", None):  # The test batch may come by this hook.
        length = batch["input_ids"].shape[-1]
        obstacle = packing.obstacle_to_own_mask(model, None if is_sharded else model, length)
    if obstacle and (has_stock_forward(model) or hasattr(model, packing.LOST_FLASH_ATTENTION)):
        packing.refuse_shared_rows(batch, obstacle)
    return not obstacle and (learns or packing.shares_rows(batch))


def _after(wrapped: Any, _: Any, output: Any) -> Any:
    if torch.compiler.is_compiling() or not _calls:
        return None
    _calls.pop().close()
    is_over = output is not None and not torch.is_grad_enabled()
    if is_over and wrapped in _listeners and (tell := _listeners[wrapped]()):
        tell()
    return with_deferred_logits(output)
