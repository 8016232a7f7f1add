"""What kind of loss a model gives. Of a user's own `forward`, that is measured."""

from collections.abc import Mapping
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
)


@dataclass(frozen=True)
class LossForm:
    shifts: bool = False  # Each label is predicted from the tokens before it.
    is_mean_of_labels: bool = False


def loss_form(model: Any) -> LossForm:
    inner = stock_model(model)
    is_mean = inner is not None and not hasattr(inner.config, "ctc_loss_reduction")
    assumed = LossForm(shifts_labels(model), is_mean)
    if has_stock_forward(model) or not shifts_labels(outermost_stock_model(model)):
        return assumed
    return measured_loss_form(model) or assumed


def measured_loss_form(model: Any) -> LossForm | None:
    """None if it gives no loss for three tokens, as when its weights are sharded."""
    tokens = torch.tensor([[3, 4, 5]], device=next(model.parameters()).device)
    without_the_first = tokens.masked_fill(tokens == 3, IGNORED_LABEL)

    def loss(labels: torch.Tensor) -> float:
        rows = tokens.expand_as(labels)
        output = model(input_ids=rows, attention_mask=torch.ones_like(rows), labels=labels)
        return float(output["loss"] if isinstance(output, Mapping) else output[0])

    with dry_run(model), torch.random.fork_rng([]), torch.compiler.set_stance("force_eager"):
        try:
            one, shorter, two = map(loss, (tokens, without_the_first, tokens.repeat(2, 1)))
        except Exception:  # It is the user's, and may take anything.
            return None
    if not 0 < one < float("inf"):
        return None
    return LossForm(abs(shorter / one - 1) < 1e-6, abs(two / one - 1) < 0.25)
