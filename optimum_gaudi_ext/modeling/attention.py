"""`gaudi_fused_sdpa`: the SDK's attention kernel, behind Transformers' attention interface."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function, sdpa_mask
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from optimum_gaudi_ext.modeling import pickling
from optimum_gaudi_ext.modeling.introspection import stock_models
from optimum_gaudi_ext.modeling.replacement import Example, Replacement, samples
from optimum_gaudi_ext.modeling.shared_work import made_of, opaque
from optimum_gaudi_ext.modeling.standing import runs
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.runtime import card

_NAME = "fused_attention"


@dataclass(frozen=True)
class KernelSettings:
    recompute: bool = True
    fast_softmax: bool = False
    # Known on the host: no real token of this batch follows padding.
    right_padded: bool = False

    @classmethod
    def of(cls, recompute: bool | None, flags: Any) -> "KernelSettings":
        """Unless it is asked for, recomputing gives way to a fast softmax that can't go with it."""
        fast = flags.flash_attention_fast_softmax
        if recompute is None:
            recompute = not fast or flags.flash_attention_causal_mask
        return cls(recompute, fast)


_settings = KernelSettings()


def choose(model: torch.nn.Module, name: str) -> None:
    """Give each part that can take it the attention that the user asked for."""
    for inner in stock_models(model):
        if name != FUSED_ATTENTION:
            inner.set_attn_implementation(name)
        elif follows_the_interface(inner):
            _fuse(inner)


def follows_the_interface(model: Any) -> bool:
    return bool(model._supports_sdpa and model._can_set_attn_implementation())


def _uses_sdpa(model: Any) -> bool:
    """A model that was loaded with other attention keeps it."""
    in_use = model.config._attn_implementation if isinstance(model, PreTrainedModel) else None
    return in_use in ("sdpa", FUSED_ATTENTION) and follows_the_interface(model)


def _fuse(model: Any) -> None:
    register()
    model.set_attn_implementation({"": FUSED_ATTENTION})  # This part alone.


def _unfuse(model: Any) -> None:
    if _uses_sdpa(model) and model.config._attn_implementation == FUSED_ATTENTION:
        model.set_attn_implementation({"": "sdpa"})


def _examples(model: Any) -> Iterator[Example]:
    def size_of(layer: Any, *names: str) -> int | None:
        return next((n for name in names if type(n := vars(layer).get(name)) is int), None)

    kinds = {
        (size, size_of(layer, "v_head_dim") or size, size_of(layer, "num_key_value_groups") or 1)
        for layer in model.modules()
        if hasattr(layer, "is_causal")
        for size in [size_of(layer, "qk_head_dim", "head_dim", "attention_head_size") or 64]
    }
    masks = ("causal", "padded", "unmasked")
    for kind, mask in itertools.product(sorted(kinds) or [(64, 64, 1)], masks):
        yield _example(*kind, mask)


def _example(size: int, value_size: int, groups: int, masking: str) -> Example:
    places = torch.arange(48, device="cpu")
    padded = torch.stack([places >= 7, places < 37])[:, None, None] & (places <= places[:, None])
    layer = SimpleNamespace(num_key_value_groups=groups, is_causal=masking != "unmasked")

    def run(function: Any, query: Any, key: Any, value: Any) -> Any:
        mask = padded.to(query.device) if masking == "padded" else None
        return function(layer, query, key, value, mask, scaling=0.7 * size**-0.5)[0]

    notes = {masking: True, **vars(_settings)}
    label = f"heads of {size}, {groups} for each key, {', '.join(filter(notes.get, notes))}"
    stock, kernel = (functools.partial(run, f) for f in (sdpa_attention_forward, fused_attention))
    shapes = (2, 2 * groups, 48, size), (2, 2, 48, size), (2, 2, 48, value_size)
    return Example(label, stock, kernel, lambda: samples(*shapes))


FUSED_SDPA = Replacement(_NAME, _uses_sdpa, _fuse, _unfuse, examples=_examples)


def register() -> None:
    pickling.stock_names[FUSED_ATTENTION] = "sdpa"
    # Without a mask function of the same name, Transformers would drop the padding mask.
    AttentionMaskInterface.register(FUSED_ATTENTION, fused_mask)
    AttentionInterface.register(FUSED_ATTENTION, fused_attention)


@contextmanager
def kernel_settings(settings: KernelSettings) -> Iterator[None]:
    """Global, not per thread: checkpointed layers run again on the backward pass's thread."""
    global _settings
    before, _settings = _settings, settings
    try:
        yield
    finally:
        _settings = before


def current_settings() -> KernelSettings:
    return _settings


def right_padded(known: bool) -> AbstractContextManager[None]:
    return kernel_settings(replace(_settings, right_padded=known))


def fused_mask(*positional: Any, **keywords: Any) -> torch.Tensor | None:
    """The stock mask, without the stock look at its values, which reads from the device."""
    padding, length, mask = keywords.get("attention_mask"), keywords.get("kv_length"), None
    if padding is not None and padding.device.type == "hpu":
        plainly_causal = (
            keywords.get("allow_is_causal_skip", True)
            and keywords.get("mask_function", causal_mask_function) is causal_mask_function
            and padding.shape[-1] == length
        )
        if _settings.right_padded and plainly_causal:
            keywords["attention_mask"] = None  # The causal mask alone hides such padding.
        elif plainly_causal and keywords.get("q_length") == length:  # Stock takes 11 operators.
            mask = padding.bool()[:, None, None].expand(-1, -1, length, -1).tril()
        else:
            keywords.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask = sdpa_mask(*positional, **keywords) if mask is None else mask
    return _for_all_layers(mask) if mask is not None and mask.device.type == "hpu" else mask


@opaque
def _for_all_layers(mask: torch.Tensor) -> torch.Tensor:
    """Any other mask may be changed between two calls, so its forms are made anew."""
    made_of[mask] = {}
    return mask


def fused_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    on_hpu = query.device.type == "hpu"
    autocast = on_hpu and torch.is_autocast_enabled("hpu")
    dtype = torch.get_autocast_dtype("hpu") if autocast else query.dtype
    if not on_hpu or not runs(_NAME, _obstacle(query, key, attention_mask, dtype, keywords)):
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, is_causal, **keywords
        )

    length = query.shape[2]
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(is_causal and attention_mask is None and length > 1)
    if causal:  # A static cache's unused slots.
        key, value = key[:, :, :length], value[:, :, :length]
    mask, attending_rows = _kernel_mask(attention_mask, query, key, dtype)
    fast = (
        _settings.fast_softmax and dtype == torch.bfloat16 and (causal or not _settings.recompute)
    )
    tensors = (x.to(dtype) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    softmax = "fast" if fast else "None"
    output = card.fused_attention(
        *tensors, mask, dropout, causal, scale, softmax, _settings.recompute
    )
    if attending_rows is not None:  # Left padding attends to nothing, and torch gives it zeros.
        output = output * attending_rows
    return output.transpose(1, 2).contiguous(), None


def _obstacle(query: Any, key: Any, mask: Any, dtype: torch.dtype, keywords: Any) -> str | None:
    if dtype not in card.KERNEL_DTYPES:
        return "attention is in fp16"
    # The kernel gives a mask no gradient, so a learned bias would never train.
    if keywords.get("position_bias") is not None or (mask is not None and mask.requires_grad):
        return "attention has a learned bias"
    if keywords.get("softcap") is not None or keywords.get("s_aux") is not None:
        return "attention has a soft cap or sinks"
    return None if query.dim() == 4 and query.shape[0] == key.shape[0] else "rows share their keys"


def _kernel_mask(
    mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if mask is None:
        return None, None
    additive, *attending_rows = _kernel_forms(mask, dtype)
    if additive.dim() != 4 or additive.shape[::3] != (query.shape[0], key.shape[2]):
        additive = additive[(None,) * (4 - additive.dim())][..., : key.shape[2]]
        additive = additive.expand(query.shape[0], -1, -1, -1)
    return additive, attending_rows[0] if attending_rows else None


@opaque
def _kernel_forms(mask: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    forms: dict[torch.dtype, tuple[torch.Tensor, ...]] = made_of.get(mask, {})
    if dtype not in forms:
        forms[dtype] = _additive(mask, dtype)
    return forms[dtype]


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Intel tests the kernel's training only with finite masks that are added to the scores."""
    lowest = torch.finfo(dtype).min / 2  # With room for a score.
    if mask.dtype != torch.bool:
        return (mask.to(dtype).clamp(min=lowest),)
    additive = torch.full_like(mask, lowest, dtype=dtype).masked_fill_(mask, 0)
    return additive, mask.any(dim=-1, keepdim=True)
