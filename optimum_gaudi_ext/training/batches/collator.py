"""Pads whatever a collator returns to one of a few lengths, and fills a short batch."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import (
    IGNORED_LABEL,
    is_encoder_decoder,
    stock_model,
    takes_attention_mask,
)
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.batches.lengths import choose_lengths

_TARGET_KEYS = ("labels", "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class BucketRules:
    limit: int
    pad_token_id: int
    encoder_decoder: bool
    takes_mask: bool
    full_batch: int | None  # None where filler rows would change a result.


def rules_for(
    model: torch.nn.Module, tokenizer: Any, limit: int, full_batch: int | None = None
) -> BucketRules:
    config, inner = getattr(model, "config", None), stock_model(model)
    text = None if inner is None else inner.config.get_text_config()
    end = getattr(text, "vocab_size", None) or math.inf  # SmolVLM's config names a token past it.
    # The config's first: a decoder that classifies finds its last token by that one.
    pad_tokens = (getattr(owner, "pad_token_id", None) for owner in (config, tokenizer, text))
    return BucketRules(
        limit=limit,
        pad_token_id=next((i for i in pad_tokens if i is not None and 0 <= i < end), 0),
        encoder_decoder=is_encoder_decoder(model),
        takes_mask=takes_attention_mask(model),
        full_batch=full_batch,
    )


@dataclass
class _Axis:
    """One length: that of `leader`, which the tensors of `keys` share."""

    leader: str
    keys: set[str]
    seen: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)


class BucketCollator:
    """Passes batches through as they are until `fit` has seen the data."""

    def __init__(self, collate: Callable[[Any], Any], rules: BucketRules) -> None:
        self.collate, self._rules = collate, rules
        self.axes: list[_Axis] | None = None

    def __getattr__(self, name: str) -> Any:
        """Other libraries' trainers look at their collator."""
        if name.startswith("_") or name == "collate":
            raise AttributeError(name)
        return getattr(self.collate, name)

    def fit(self, batches: Iterable[Any]) -> None:
        axes: dict[str, _Axis] = {}
        for batch in batches:
            for leader, candidates in self._candidates(batch).items():
                axis = axes.setdefault(leader, _Axis(leader, candidates))
                shape = batch[leader].shape
                # By what they do in every batch: three class labels can meet three tokens.
                axis.keys &= {key for key in candidates if batch[key].shape[: len(shape)] == shape}
                axis.seen.append(shape[-1])
        for axis in axes.values():
            axis.lengths, axis.seen = choose_lengths(axis.seen, self._rules.limit), []
        self.axes = list(axes.values())

    def __call__(self, records: Any) -> Any:
        batch = self.collate(records)
        if not self.axes:
            return batch
        batch = self.lengthened(batch)
        if self._rules.full_batch and len(records) < self._rules.full_batch:
            _add_filler(batch, len(records), self._rules.full_batch - len(records))
        return batch

    def lengthened(self, plain: Mapping[str, Any]) -> dict[str, Any]:
        batch = dict(plain)
        if self._rules.takes_mask and "input_ids" in batch and not _is_masked_or_packed(batch):
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        for axis in self.axes or ():
            if axis.leader in batch:  # Data sets that are mixed may have different columns.
                self._lengthen(batch, axis)
        return batch

    def _candidates(self, batch: Any) -> dict[str, set[str]]:
        items = batch.items() if isinstance(batch, Mapping) else ()
        tensors = {key for key, value in items if torch.is_tensor(value) and value.dim() > 1}
        if "input_ids" in tensors and "start_positions" in batch:
            raise GaudiError(
                "--shape_buckets would change the loss of question answering, which is taken over "
                "all positions, padding too. Drop the flag, and pad to one length."
            )
        if any(batch[key].dim() == 4 for key in tensors & {"attention_mask"}):
            raise GaudiError("--shape_buckets can't pad a 4-D attention mask. Drop the flag.")
        targets = tensors & set(_TARGET_KEYS) if self._rules.encoder_decoder else set()
        found = {}
        # Other columns of text, such as `anchor_input_ids`. The longest name claims its keys first.
        for leader in sorted(tensors - {"input_ids", *_TARGET_KEYS}, key=len, reverse=True):
            prefix = leader.removesuffix("input_ids")
            if prefix != leader and f"{prefix}attention_mask" in tensors:
                found[leader] = {key for key in tensors if key.startswith(prefix)}
                tensors -= found[leader]
        if "input_ids" in tensors and (self._rules.takes_mask or _is_masked_or_packed(batch)):
            found["input_ids"] = tensors - targets
        leaders = [key for key in _TARGET_KEYS[:2] if key in targets]
        if leaders and not batch[leaders[0]].is_floating_point():
            found[leaders[0]] = targets
        return found

    def _lengthen(self, batch: dict[str, Any], axis: _Axis) -> None:
        """Always on the right, even after left padding: no real token changes its position."""
        shape = batch[axis.leader].shape
        place = bisect.bisect_left(axis.lengths, shape[-1])
        if place == len(axis.lengths) or not (extra := axis.lengths[place] - shape[-1]):
            return
        added_mask = {"attention_mask"} if axis.leader == "input_ids" else set()
        for key in (axis.keys | added_mask) & batch.keys():
            tensor = batch[key]
            tail = tensor.new_full(
                (*shape[:-1], extra, *tensor.shape[len(shape) :]), self._pad(key)
            )
            if key == "position_ids":  # Counting from 0 starts a packed sequence of its own.
                tail += torch.arange(extra, dtype=tail.dtype)
            batch[key] = torch.cat([tensor, tail], dim=len(shape) - 1)

    def _pad(self, key: str) -> int:
        if key.endswith("input_ids"):
            return self._rules.pad_token_id
        return IGNORED_LABEL if key.endswith("labels") else 0


def _is_masked_or_packed(batch: Mapping[str, Any]) -> bool:
    return "attention_mask" in batch or "position_ids" in batch


def _add_filler(batch: dict[str, Any], rows: int, extra: int) -> None:
    """Copies of the first row, with labels that the loss ignores."""
    labels = batch.get("labels")
    row_by_row = all(
        torch.is_tensor(value) and value.shape[:1] == (rows,) for value in batch.values()
    )
    if labels is None or not row_by_row or labels.is_floating_point():
        return
    for key, tensor in batch.items():
        filler = tensor[:1].expand(extra, *tensor.shape[1:]).clone()
        if key.endswith("labels"):
            filler.fill_(IGNORED_LABEL)
        elif key == "attention_mask":  # One token stays, since mean pooling divides by the count.
            filler.zero_()[..., 0] = 1
        batch[key] = torch.cat([tensor, filler])
