"""Whether and how records that share a row are kept apart, for every trainer.

In a packed row, `position_ids` start again from 0 where a record does.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_MASKED_LM_MAPPING, masking_utils

from optimum_gaudi_ext.modeling import pickling
from optimum_gaudi_ext.modeling.introspection import (
    IGNORED_LABEL,
    dry_run,
    has_stock_forward,
    outermost_stock_model,
    rounding_tolerance,
    stock_model,
    stock_models,
)
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.attributes import swapped

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# A config's setting, and the function with which a model applies it.
_WINDOWS = {
    "sliding_window": "create_sliding_window_causal_mask",
    "attention_chunk_size": "create_chunked_causal_mask",
}
_OF_PACKED_ROWS = ("seq_idx", "cu_seq_lens_", "max_length_")
_FOR_THE_ROUTER = "mask_is_for_the_router"
# Set on a model whose program asked for it. It keeps records apart in any model, an encoder too.
LOST_FLASH_ATTENTION = "_gaudi_lost_flash_attention"
# As in Transformers 5.3.
_TAKES_PLACES = "cache_position" in inspect.signature(masking_utils.create_causal_mask).parameters
# By model and attention, since a test batch reads from the device.
_tried: WeakKeyDictionary[Any, dict[str, str | None]] = WeakKeyDictionary()


def may_be_packed(batch: Any) -> bool:
    """Transformers looks for records in `position_ids` only where there is no mask."""
    if not isinstance(batch, Mapping) or batch.get("attention_mask") is not None:
        return False
    tokens, positions = batch.get("input_ids"), batch.get("position_ids")
    return torch.is_tensor(tokens) and torch.is_tensor(positions) and positions.dim() == 2


def shares_rows(batch: Mapping[str, Any]) -> bool:
    """Of one that may be packed. It reads from the device."""
    return bool((batch["position_ids"][:, 1:] == 0).any())


def refuse_shared_rows(batch: Mapping[str, Any], obstacle: str) -> None:
    if shares_rows(batch):
        raise GaudiError(
            f"The records of a packed row would see one another, as {obstacle}. Use a collator "
            "that pads, with a row for each record."
        )


def check_encoder(model: Any, batch: Mapping[str, Any]) -> None:
    """Only with FlashAttention do its positions, where they start again, begin a record."""
    if hasattr(model, LOST_FLASH_ATTENTION):
        refuse_shared_rows(batch, f"only FlashAttention parts them in {type(model).__name__}")


def obstacle_to_packing(model: Any, length: int, can_run: bool) -> str | None:
    """Why rows of this `length` would mix their records up, even under `keep_records_apart`."""
    return _counts_along_the_row(model, length) or _obstacle(
        model, model if can_run else None, length
    )


def obstacle_to_own_mask(model: Any, runner: Any, length: int = 0) -> str | None:
    """The same, where the model makes its mask. `runner` is None, or can run it on a test batch."""
    model = stock_model(model) or model
    known, attention = _tried.setdefault(model, {}), model.config._attn_implementation
    if runner is not None and attention not in known:
        known[attention] = _obstacle(model, runner, None)
    found = _obstacle(model, None, None) if runner is None else known[attention]
    return found or _counts_along_the_row(model, length)


def short_windows(model: Any, length: int) -> list[str]:
    """The settings by which a token does not see all of a row of this `length`."""
    config = model.config.get_text_config()
    return [name for name in _WINDOWS if 0 < (getattr(config, name, None) or 0) < length]


def _counts_along_the_row(model: Any, length: int) -> str | None:
    """From its start, and not from the record's. It shows only on rows too long for a test."""
    config, name = model.config.get_text_config(), type(model).__name__
    if getattr(config, "attn_temperature_tuning", False) and length > config.floor_scale:
        return f"{name} scales attention by the place in a row, past {config.floor_scale} tokens"
    restarts = hasattr(masking_utils, "remap_positions_for_packed_sequence")
    if not restarts and "attention_chunk_size" in short_windows(model, length):
        return f"this release of Transformers counts {name}'s chunks from the start of a row"
    return None


def _obstacle(model: Any, runner: Any, masked_length: int | None) -> str | None:
    config, name = model.config.get_text_config(), type(model).__name__
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    if not any("position_ids" in inspect.signature(one).parameters for one in forwards):
        return f"{name} takes no position_ids"
    if set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"{name} has recurrent or other layers that no mask holds back"
    if masked_length and getattr(config, "output_router_logits", False):
        return f"{name}'s router loss needs the padding mask"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:  # RoBERTa's positions don't start at 0.
        return f"{name} was built as an encoder"
    if not model._can_set_attn_implementation():
        return f"{name} makes its own attention mask"
    if runner is not None and not _packed_equals_alone(runner, masked_length):
        return f"on a test batch, {name} gave a packed record other results than it has alone"
    return None


def _packed_equals_alone(model: Any, masked_length: int | None) -> bool:
    """No list of rules is complete."""
    device = next(model.parameters()).device
    tokens = (torch.arange(8) * 7 % 13 + 3)[None].to(device)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]).to(device)
    with dry_run(model), torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        try:
            for window in short_windows(model, masked_length) if masked_length else ():
                stack.enter_context(swapped(model.config.get_text_config(), window, 2))
            alone = model(input_ids=tokens[:, 3:], use_cache=False).logits
            if masked_length:
                stack.enter_context(keep_records_apart(model))
            packed = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
        except Exception:  # Each model has its own way to refuse such a batch.
            return False
    error = (packed[:, -5:] - alone[:, -5:]).float().norm()
    autocast = any(hasattr(part, "_original_forward") for part in model.modules())
    return bool(error <= rounding_tolerance(model, autocast) * alone.float().norm())


def keep_records_apart(model: Any) -> ExitStack:
    """Has `model` take its attention masks from `position_ids`, whether or not it would itself.

    Transformers makes them, one for each kind of layer, as it does ahead of a compiled `generate`.
    Closing the result undoes this.
    """
    inner = stock_model(model) or model
    config, windows = inner.config.get_text_config(), _applied_windows(inner)

    def with_masks(_: Any, positional: Any, batch: dict[str, Any]) -> Any:
        positions, mask = batch.get("position_ids"), batch.get("attention_mask")
        is_made = mask is not None and not (torch.is_tensor(mask) and mask.dim() == 2)
        generates = any(batch.get(name) is not None for name in ("cache", "past_key_values"))
        if positions is None or is_made or generates:
            return None
        like_embeddings = positions.new_empty((*positions.shape, 0), dtype=inner.dtype)
        no_cache: list[Any] = [None]
        if _TAKES_PLACES:
            no_cache.insert(0, torch.arange(positions.shape[1], device=positions.device))
        make: Any = masking_utils.create_causal_mask
        if any(window < positions.shape[1] for window in windows):
            make = masking_utils.create_masks_for_generate
        masks = make(config, like_embeddings, None, *no_cache, position_ids=positions)
        return positional, {**batch, "attention_mask": masks, "use_cache": False}

    # A hook on the outermost module would be compiled as a graph of its own.
    hooks = ExitStack()
    for backbone in stock_models(inner)[1:] or [inner]:
        hooks.enter_context(backbone.register_forward_pre_hook(with_masks, with_kwargs=True))
    return hooks


def _applied_windows(model: Any) -> list[int]:
    """A config may name one that its model ignores, as Moshi's and many a converted Llama's do."""
    files = [
        sys.modules[kind.__module__] for one in stock_models(model) for kind in type(one).__mro__
    ]
    return [
        getattr(model.config.get_text_config(), name)
        for name in short_windows(model, sys.maxsize)
        if any(_WINDOWS[name] in vars(file) for file in files)
    ]


@contextmanager
def own_mask(model: Any, wrapped: Any, routed: Mapping[str, Any] | None) -> Iterator[None]:
    """Around a step in which the model finds the records itself, as it does only with no cache.

    `routed` is the batch, if there is a router's loss. That would count the padding.
    """
    inner = outermost_stock_model(model)
    with ExitStack() as stack:
        stack.enter_context(swapped(inner.config.get_text_config(), "use_cache", False))
        if routed and "labels" in routed and has_stock_forward(model):
            _lasting_hook(inner.base_model, _WithoutTheRoutersMask)
            hook = _lasting_hook(wrapped, _WithTheRoutersMask)
            stack.enter_context(swapped(hook, "mask", _before_the_padding(routed)))
        yield


def _lasting_hook(module: Any, kind: type) -> Any:
    """A compiled module would be compiled again for each new hook."""
    hook = next((one for one in module._forward_pre_hooks.values() if type(one) is kind), None)
    if hook is None:
        module.register_forward_pre_hook(hook := kind(), with_kwargs=True)
        pickling.as_stock([module])
    return hook


class _WithTheRoutersMask:
    mask: torch.Tensor | None = None

    def __call__(self, _: Any, positional: Any, call: dict[str, Any]) -> Any:
        mask = self.mask
        if mask is not None and may_be_packed(call) and call["input_ids"].shape == mask.shape:
            mask = mask.to(call["input_ids"].device)
            call = {**call, "attention_mask": mask, _FOR_THE_ROUTER: True}
        return positional, call


class _WithoutTheRoutersMask:
    def __call__(self, _: Any, positional: Any, call: dict[str, Any]) -> Any:
        if call.pop(_FOR_THE_ROUTER, False):
            call["attention_mask"] = None
        return positional, call


def _before_the_padding(batch: Mapping[str, Any]) -> torch.Tensor:
    """Padding is all that follows the last record with a label."""
    records = (batch["position_ids"] == 0).cumsum(1)
    last = (records * (batch["labels"] != IGNORED_LABEL)).amax(1, keepdim=True).clamp(min=1)
    real: torch.Tensor = records <= last
    return real.long()


def unpacked(batch: Mapping[str, Any], with_mask: bool) -> dict[str, Any] | None:
    """With a padded row for each record, or None if no row is shared. It reads from the device.

    Without a mask it keeps its `position_ids`. No token sees the padding, which is on the right.
    """
    tokens = batch["input_ids"]
    starts = (batch["position_ids"].cpu() == 0).expand(tokens.shape).clone()
    starts[:, 0] = True
    places = starts.flatten().nonzero()[1:, 0]
    if len(places) < len(tokens):
        return None

    def by_record(values: torch.Tensor, filler: int) -> torch.Tensor:
        records = values.cpu().flatten(0, 1).tensor_split(places)
        return pad_sequence(list(records), True, filler).to(values.device)

    apart = {"attention_mask": by_record(torch.ones_like(tokens), 0)} if with_mask else {}
    dropped = (*_OF_PACKED_ROWS, "position_ids") if with_mask else _OF_PACKED_ROWS
    for key, value in batch.items():
        if torch.is_tensor(value) and value.shape[:2] == tokens.shape:
            value = by_record(value, IGNORED_LABEL if key.endswith("labels") else 0)
        if not key.startswith(dropped) and value is not None:
            apart[key] = value
    return apart


def record_lengths(batch: Mapping[str, Any]) -> torch.Tensor | None:
    """For each token, how many its record has. None if each row is one record with no padding."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    mask = mask if torch.is_tensor(mask) and mask.dim() == 2 else None
    if not (torch.is_tensor(positions) and positions.dim() == 2):
        return None if mask is None else (mask != 0).sum(1, keepdim=True).expand_as(mask).float()
    real = (torch.ones_like(positions) if mask is None else mask != 0).float()
    records = (positions[:, 1:] == 0).cumsum(1)
    records = torch.nn.functional.pad(records, (1, 0)).expand_as(real)
    return torch.zeros_like(real).scatter_add_(1, records, real).gather(1, records)
