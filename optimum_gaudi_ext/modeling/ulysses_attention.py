"""`--context_parallel_size`: Ulysses behind Transformers' attention interface."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import AttentionInterface

from optimum_gaudi_ext.modeling import pickling
from optimum_gaudi_ext.modeling.attention import fused_attention, fused_mask
from optimum_gaudi_ext.parallel import ulysses

_whole: ulysses.WholeSequence | None = None


def use_ulysses(model: Any, fused: bool) -> None:
    """Outside `sliced`, the model still works on whole sequences, as for `generate()`."""
    name = "gaudi_ulysses_fused_sdpa" if fused else "gaudi_ulysses_sdpa"
    mask, attend = (
        (fused_mask, fused_attention)
        if fused
        else (masking_utils.sdpa_mask, sdpa_attention_forward)
    )
    masking_utils.AttentionMaskInterface.register(name, lambda **given: _mask(mask, given))
    AttentionInterface.register(
        name, lambda *tensors, **given: _attention(attend, *tensors, **given)
    )
    model.set_attn_implementation(name)
    pickling.stock_names[name] = "sdpa"
    pickling.as_stock([model.config, model.config.get_text_config()])


@contextmanager
def sliced(batch: Mapping[str, Any], group: dist.ProcessGroup) -> Iterator[dict[str, Any]]:
    """Gives this rank's slice. The block must hold the backward pass too, for checkpointing."""
    global _whole
    local, _whole = ulysses.slice_batch(batch, group)
    try:
        yield local
    finally:
        _whole = None


def _mask(make: Any, given: dict[str, Any]) -> Any:
    """The model asks for its slice's mask, and gets the whole sequence's."""
    if _whole is None:
        return make(**given)
    given.update(kv_length=_whole.length, attention_mask=_whole.padding_mask)
    if "cache_position" in given:  # Transformers 5.3 passes the positions, not their number.
        given["cache_position"] = torch.arange(_whole.length, device=given["cache_position"].device)
    else:
        given["q_length"] = _whole.length
    if _whole.segments is not None:
        packed = masking_utils.packed_sequence_mask_function(_whole.segments)
        given["mask_function"] = masking_utils.and_masks(given["mask_function"], packed)
        given["allow_is_causal_skip"] = False
    return make(**given)


def _attention(attend: Any, module: Any, *tensors: Any, **given: Any) -> tuple[Any, None]:
    if _whole is None:
        output, _ = attend(module, *tensors, **given)
        return output, None
    query, key, value = (ulysses.to_whole_sequence(states, _whole.group) for states in tensors[:3])
    layer = SimpleNamespace(
        num_key_value_groups=query.shape[1] // key.shape[1],
        is_causal=getattr(module, "is_causal", True),
    )
    output, _ = attend(layer, query, key, value, *tensors[3:], **given)
    return ulysses.to_own_slice(output, _whole.group), None
