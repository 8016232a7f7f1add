"""wav2vec2 and its kin with static shapes: the SDK's CTC loss, and SpecAugment by `where`."""

import copy
import functools
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL
from optimum_gaudi_ext.modeling.replacement import Example, Replacement, samples
from optimum_gaudi_ext.modeling.shared_work import models, while_tracing
from optimum_gaudi_ext.runtime import card

_STOCK_CTC: Any = LOSS_MAPPING.get("ForCTC")  # Older releases have it within each model.
_ZERO, _EMBEDDING, _STATE = range(3)


def ctc_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    logit_lengths: torch.Tensor,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = IGNORED_LABEL,
    **_: Any,
) -> Any:
    settings = (blank_token_id, reduction, zero_infinity)
    if logits.device.type != "hpu":
        return _STOCK_CTC(logits, labels, logit_lengths, *settings, ignore_index)
    real = (labels != ignore_index) & (labels != blank_token_id)
    # Each row's targets move to its front, and the rest to a column that is then dropped.
    places = torch.where(real, real.cumsum(1) - 1, labels.shape[1])
    targets = labels.new_zeros(len(labels), labels.shape[1] + 1).scatter(1, places, labels)[:, :-1]
    scores = logits.float().log_softmax(-1).transpose(0, 1)
    return card.fused_ctc(scores, targets, logit_lengths, real.sum(1), *settings)


def _uses_ctc(model: Any) -> bool:
    is_ctc = isinstance(model, PreTrainedModel) and getattr(model, "loss_type", None) == "ForCTC"
    return is_ctc and model.loss_function in (_STOCK_CTC, ctc_loss)


def _undo_ctc(model: Any) -> None:
    if vars(model).get("_loss_function") is ctc_loss:
        del model._loss_function


def _ctc_examples(model: Any) -> Iterator[Example]:
    reduction = getattr(model.config, "ctc_loss_reduction", "mean")

    def run(function: Any, logits: torch.Tensor) -> Any:
        labels = torch.tensor([[1, 2, 2, 5], [3, 4, -100, -100]], device=logits.device)
        return function(logits, labels, labels.new_tensor([24, 17]), 0, reduction)

    stock, kernel = (functools.partial(run, f) for f in (_STOCK_CTC, ctc_loss))
    yield Example(reduction, stock, kernel, lambda: samples((2, 24, 8)))


def _mask_hidden_states(
    self: Any, states: torch.Tensor, mask_time_indices: Any = None, attention_mask: Any = None
) -> Any:
    if states.device.type != "hpu" or not (self.training or mask_time_indices is not None):
        return type(self)._mask_hidden_states(self, states, mask_time_indices, attention_mask)
    given = (states.detach(), mask_time_indices, attention_mask)
    if torch.compiler.is_compiling() and _is_known(id(self)):
        sources = _as_an_operator(id(self), *given)
    else:
        sources = _sources(self, *given)
    # Whole frames and whole features, so that the backward pass keeps no mask of the full size.
    if hasattr(self, "masked_spec_embed"):
        frames = (sources == _EMBEDDING).any(2, keepdim=True)
        states = torch.where(frames, self.masked_spec_embed.to(states.dtype), states)
    if getattr(self.config, "mask_feature_prob", 1) > 0:
        states = states.masked_fill((sources == _ZERO).any(1, keepdim=True), 0)
    return states


def _sources(model: Any, states: torch.Tensor, spans: Any, mask: Any) -> torch.Tensor:
    """The stock method draws the spans, on a CPU tensor that then says where each value is from."""
    stand_in = copy.copy(model)
    stand_in._parameters = {"masked_spec_embed": torch.tensor(_EMBEDDING)}
    masks = (None if given is None else given.cpu() for given in (spans, mask))
    sources = stand_in.__class__._mask_hidden_states(
        stand_in, torch.full(states.shape, _STATE, dtype=torch.int8), *masks
    )
    return torch.as_tensor(sources).to(states.device)


@while_tracing
def _is_known(model: int) -> bool:
    return model in models


@torch.library.custom_op("gaudi_ext::spec_augment", mutates_args=())
def _as_an_operator(
    model: int, states: torch.Tensor, spans: torch.Tensor | None, mask: torch.Tensor | None
) -> torch.Tensor:
    """A graph can hold NumPy's random draws in no other way."""
    return _sources(models[model], states, spans, mask)


_as_an_operator.register_fake(lambda _, like, *__: like.new_empty(like.shape, dtype=torch.int8))


def _has_spec_augment(model: Any) -> bool:
    return hasattr(model, "_mask_hidden_states") and getattr(
        model.config, "apply_spec_augment", True
    )


FUSED_CTC = Replacement(
    "fused_ctc",
    _uses_ctc,
    lambda model: setattr(model, "loss_function", ctc_loss),
    _undo_ctc,
    examples=_ctc_examples,
)
STATIC_SPEC_AUGMENT = Replacement(
    "static_spec_augment",
    _has_spec_augment,
    lambda model: setattr(model, "_mask_hidden_states", MethodType(_mask_hidden_states, model)),
    lambda model: vars(model).pop("_mask_hidden_states", None),
    is_kernel=False,
)
