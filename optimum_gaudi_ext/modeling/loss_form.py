"""What kind of loss a model gives. Of a user's own `forward`, that is measured."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import (
    IGNORED_LABEL,
    dry_run,
    has_stock_forward,
    outermost_stock_model,
    shifts_labels,
    stock_model,
    takes_attention_mask,
)


@dataclass(frozen=True)
class LossForm:
    shifts: bool = False  # Each label is predicted from the tokens before it.
    is_mean_of_labels: bool = False


def loss_form(model: Any) -> LossForm:
    """What can't be measured is taken to be neither, and so is treated as on stock."""
    if has_stock_forward(model):
        is_ctc = hasattr(stock_model(model).config, "ctc_loss_reduction")
        return LossForm(shifts_labels(model), not is_ctc)
    if not shifts_labels(outermost_stock_model(model)):
        return LossForm()
    if any(hasattr(weight, "ds_id") or weight.is_meta for weight in model.parameters()):
        return LossForm(shifts_labels(model))  # No rank can run it alone.
    return measured_loss_form(model) or LossForm()


def measured_loss_form(model: Any) -> LossForm | None:
    """None if it gives no loss for three tokens."""
    tokens = torch.tensor([[3, 4, 5]], device=next(model.parameters()).device)
    none = torch.full_like(tokens, IGNORED_LABEL)
    without_the_first = torch.cat([none[:, :1], tokens[:, 1:]], 1)

    def loss(labels: torch.Tensor) -> float:
        rows = tokens.repeat(len(labels), 1)
        mask = {"attention_mask": torch.ones_like(rows)} if takes_attention_mask(model) else {}
        output = model(input_ids=rows, labels=labels, **mask)
        return float(output["loss"] if isinstance(output, Mapping) else output[0])

    with _without_a_trace(model):
        try:
            one, shorter = loss(tokens), loss(without_the_first)
            # A sum would be twice as large, and a mean over rows a third smaller.
            three = loss(torch.cat([tokens, tokens, none]))
        except Exception:  # It is the user's, and may take anything.
            return None
    if not 0 < one < float("inf"):
        return None
    return LossForm(abs(shorter / one - 1) < 1e-6, abs(three / one - 1) < 0.1)


@contextmanager
def _without_a_trace(model: Any) -> Iterator[None]:
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with dry_run(model), torch.random.fork_rng([]), torch.compiler.set_stance("force_eager"):
        try:
            yield
        finally:
            for name, buffer in model.named_buffers():
                if name in before and before[name].shape == buffer.shape:  # Or it is a cache.
                    buffer.copy_(before[name])
