"""How a trainer makes its loss, as plain facts for the parts that scale, share or spare it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from optimum_gaudi_ext.modeling import routers
from optimum_gaudi_ext.modeling.introspection import has_stock_forward, stock_model
from optimum_gaudi_ext.modeling.loss_form import LossForm
from optimum_gaudi_ext.modeling.own_code import runs_own_code


class Loss(NamedTuple):
    model: Any
    wrapped: Any  # The model under DDP or `torch.compile`.
    compute: Callable[[Any, Any], Any]  # Of a batch and a label count.
    is_stock: bool  # Whether `compute_loss` is the Trainer's own.
    scales_for_ranks: bool  # The trait of that name.
    takes_count: bool  # Whether the model is handed `num_items_in_batch`.
    has_function: bool  # Whether there is a `compute_loss_func`.
    declared_sum: bool | None  # The Trainer's `loss_is_scaled_for_ga`.
    form: LossForm  # Of the model's own loss.
    is_split: bool  # Whether ranks or devices share a batch in some other way than by rows.
    is_cut: bool  # Whether a step has several micro-batches, or ranks.
    is_declared: bool  # Whether `scales_for_ranks` speaks of this very `compute_loss`.
    # TRL's trainers turn a router's loss on, and weight it, themselves.
    own_router_switch: bool | None
    own_router_weight: float | None

    @property
    def is_rescaled(self) -> bool:
        """Whether we make the model honour the label count: its loss is a mean, used as it is."""
        is_known = self.is_stock or self.scales_for_ranks or self.declared_sum
        uses_count = self.declared_sum is not False and not self.has_function
        return bool(is_known and uses_count and self.form.is_mean_of_labels and not self.is_split)

    @property
    def is_mean_of_rows(self) -> bool:
        """As far as we know, where no label count comes with it."""
        inner = stock_model(self.model)
        is_mean = inner is not None and getattr(inner.config, "ctc_loss_reduction", "") != "sum"
        return self.declared_sum is False or (self.reads_no_logits and is_mean)

    @property
    def ignores_count(self) -> bool:
        """CTC's mean is over rows."""
        return (
            self.declared_sum is None
            and not self.form.is_mean_of_labels
            and self.is_mean_of_rows
            and hasattr(stock_model(self.model).config, "ctc_loss_reduction")
        )

    @property
    def reads_no_logits(self) -> bool:
        return self.is_stock and not self.has_function

    @property
    def needs_own_count(self) -> bool:
        """Whether we count the labels for a model that takes no count. `LossShare` applies it."""
        uses_count = self.is_stock or self.is_declared
        return self.is_cut and not self.takes_count and uses_count and self.is_rescaled

    @property
    def has_router(self) -> bool:
        return routers.is_balanced(self.model, self.own_router_switch)

    @property
    def router_weights(self) -> Mapping[str, float]:
        own = self.own_router_weight
        return routers.coefficients(self.model) if own is None else {"aux_loss": own}

    @property
    def sees_no_padding(self) -> bool:
        """Whether nothing but a decoder's loss over the real tokens comes of a step."""
        return (
            self.reads_no_logits
            and not (self.is_split or self.has_router)
            and has_stock_forward(self.model)
            and self.form.shifts
            and not runs_own_code(self.model)
        )
