"""Keeps the records of a packed row from attending to each other, where a model allows that."""

import inspect
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from optimum_gaudi_ext.modeling.introspection import dry_run, rounding_tolerance

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOWS = ("sliding_window", "attention_chunk_size")


def keep_records_apart(model: Any) -> RemovableHandle:
    """Has `model` take its attention mask from `position_ids`, on the device.

    Transformers would do so itself for a batch with no mask, but reads from the device to decide.
    """

    def with_mask(_: Any, positional: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        positions = batch["position_ids"]
        places = torch.arange(positions.shape[1], device=positions.device)
        distance = places[:, None] - places
        mask = ((distance >= 0) & (distance <= positions[:, :, None]))[:, None]
        if model.config._attn_implementation == "eager":  # Which adds its mask to the scores.
            mask = (~mask).to(model.dtype) * torch.finfo(model.dtype).min
        return positional, {**batch, "attention_mask": mask}

    handle: RemovableHandle = model.register_forward_pre_hook(with_mask, with_kwargs=True)
    return handle


def obstacle_to_packing(model: Any, length: int, can_run: bool) -> str | None:
    """Why one mask and `position_ids` would not give each record the results that it has alone."""
    config, name = model.config.get_text_config(), type(model).__name__
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return f"{name} takes no position_ids"
    if set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"{name} has recurrent or other layers that no mask holds back"
    if any(0 < (getattr(config, window, None) or 0) < length for window in _WINDOWS):
        return f"{name}'s attention window is shorter than --max_length"
    if getattr(config, "output_router_logits", False):
        return f"{name}'s router loss needs the padding mask"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:  # RoBERTa's positions don't start at 0.
        return f"{name} was built as an encoder"
    if not model._can_set_attn_implementation():
        return f"{name} makes its own attention mask"
    if can_run and not _packed_equals_alone(model):
        return f"on a test batch, {name} gave a packed record other results than it has alone"
    return None


def _packed_equals_alone(model: Any) -> bool:
    """No list of rules is complete."""
    tokens = (torch.arange(8, device=model.device) * 7 % 13 + 3)[None]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=model.device)
    with dry_run(model):
        alone = model(input_ids=tokens[:, 3:], use_cache=False).logits
        try:
            with keep_records_apart(model):
                packed = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
        except Exception:  # Each model has its own way to refuse such a mask.
            return False
    error = (packed[:, 3:] - alone).float().norm() / alone.float().norm()
    return bool(error <= rounding_tolerance(model, autocast=False))
