"""Has a model that is handed the step's label count return its share of the step's loss.

Stock relies on that, but many models ignore the count, or take none, and return their own mean.
Those that use it still add their router's loss in full, in each micro-batch.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL
from optimum_gaudi_ext.training.loss.labels import predicted_labels
from optimum_gaudi_ext.training.loss_facts import Loss


class LossShare:
    def __init__(self, args: Any) -> None:
        self._args = args
        self.count: Any = None  # What the model was handed last.
        self.shift_labels: Any = None  # The batch's own, which a loss takes before its `labels`.
        self.brings_count = False  # To a model that takes none.
        self._coefficients: Mapping[str, float] = {}
        self._router_share = 1.0

    def micro_batch(
        self, loss: Loss, batch: Any, share: float, brings_count: bool = False
    ) -> AbstractContextManager[None]:
        """`share` is this micro-batch's, of a mean over the step's."""
        is_needed = loss.is_cut or self._args.label_smoothing_factor
        return self._shared(loss, batch, share, brings_count) if is_needed else nullcontext()

    @contextmanager
    def _shared(self, loss: Loss, batch: Any, share: float, brings_count: bool) -> Iterator[None]:
        self._coefficients, self._router_share = loss.router_weights, share
        self.brings_count = brings_count
        self.shift_labels = batch.get("shift_labels") if isinstance(batch, Mapping) else None
        is_hooked = loss.is_cut and not loss.is_split and loss.declared_sum is not False
        try:
            with self._taken_by(loss) if is_hooked else nullcontext():
                yield
        finally:
            self._router_share, self.count, self.shift_labels = 1.0, None, None
            self.brings_count = False

    @contextmanager
    def _taken_by(self, loss: Loss) -> Iterator[None]:
        """Hooks on the outermost wrapper, so that they are neither compiled nor captured.

        Unless the loss is rescaled, we don't know what becomes of it, and mend the router's part.
        """
        wrapped, shifts, rescales = loss.wrapped, loss.form.shifts, loss.is_rescaled
        takes_count = loss.takes_count and not self.brings_count
        own: Any = None

        def before(_: Any, positional: Any, keywords: dict[str, Any]) -> Any:
            nonlocal own
            keywords, labels = dict(keywords), predicted_labels(keywords, shifts)
            self.count, own = keywords.pop("num_items_in_batch", None), None
            if self.count is None:
                return None
            if rescales and labels is not None:
                own = count_labels(labels)
            if takes_count:  # By its own count, each model gives its mean.
                keywords["num_items_in_batch"] = self.count if own is None else own.clamp(min=1)
            return positional, keywords

        def after(_: Any, positional: Any, output: Any) -> Any:
            if own is not None and not isinstance(output, dict):  # The loss comes first.
                parts = [self.of_mean(output[0], own, self.count), *output[1:]]
                return getattr(type(output), "_make", type(output))(parts)
            if self.count is None or not isinstance(output, dict) or output.get("loss") is None:
                return None
            router = self.router_loss(output)
            value = output["loss"] if router is None else output["loss"] - router
            value = value if own is None else self.of_mean(value, own, self.count)
            output["loss"] = self.with_router(value, router, self.count)
            return output

        with ExitStack() as hooks:
            hooks.enter_context(wrapped.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(wrapped.register_forward_hook(after))
            yield

    @staticmethod
    def of_mean(mean: torch.Tensor, own: torch.Tensor, count: Any) -> torch.Tensor:
        """A mean over `own` labels, as a part of the mean over `count`."""
        return torch.where(own > 0, mean if count is None else mean * (own / count), 0).float()

    def router_loss(self, output: Any) -> Any:
        """What the model adds to its loss to balance its experts, or None."""
        given = output if isinstance(output, Mapping) else {}
        terms = [
            coefficient * given[name]
            for name, coefficient in self._coefficients.items()
            if torch.is_tensor(given.get(name))
        ]
        return sum(terms[1:], terms[0]) if terms else None

    def with_router(self, loss: Any, router: Any, count: Any) -> Any:
        """Without a count the loss is a mean, which the trainer divides whole."""
        if router is None:
            return loss
        return (loss + router * (1.0 if count is None else self._router_share)).float()


def count_labels(labels: torch.Tensor) -> torch.Tensor:
    """In fp64, a division and a product by it cancel, so that stock's fp32 bits are kept."""
    dtype = torch.float64 if labels.device.type in ("cpu", "cuda") else torch.float32
    return (labels != IGNORED_LABEL).sum().to(dtype)
