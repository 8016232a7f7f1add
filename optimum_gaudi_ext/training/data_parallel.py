"""Weights the ranks' losses so that their average is the loss of one process."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers.trainer import Trainer

from optimum_gaudi_ext.parallel.fast_ddp import average_gradients
from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.bucket_collator import IGNORED_LABEL
from optimum_gaudi_ext.training.models import on_trial, stock_model
from optimum_gaudi_ext.training.row_sharing import RowSharingMixin


class DataParallelMixin(RowSharingMixin):
    _ignores_count: bool | None = None  # Whether the loss takes `num_items_in_batch` to no effect.

    _returns_the_models_loss = False  # As an override of `compute_loss` did in the trial.
    _counts_per_rank = False

    @contextmanager
    def _count_per_rank(self) -> Iterator[bool]:
        """Ranks' gradients are averaged, so a summed loss needs the factor of their number.

        Stock multiplies the whole loss, router losses too, and only in its own `compute_loss`. We
        divide the label count instead, where we know that nothing else applies the factor.
        Yields whether the count is to be divided.
        """
        is_stock = getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss
        if not (
            self.args.average_tokens_across_devices and (is_stock or self._returns_the_models_loss)
        ):
            yield False
            return
        with (
            swapped(self.args, "average_tokens_across_devices", False),
            swapped(self, "_counts_per_rank", True),
        ):
            yield True

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._ignores_count:
            return None
        if not self._counts_per_rank:
            return super()._get_num_items_in_batch(batch_samples, device)
        with swapped(self.args, "average_tokens_across_devices", True):
            count = super()._get_num_items_in_batch(batch_samples, device)
        return None if count is None else count / self.args.world_size

    def _try_the_loss(self, model: Any, inputs: Any) -> None:
        """Stock takes any `**kwargs` to mean that the loss is divided by `num_items_in_batch`.

        Of many models that is untrue, and their mean loss needs a weight instead.
        """
        if self._ignores_count is not None or "labels" not in inputs:
            return
        self._ignores_count = False
        declared = getattr(self, "loss_is_scaled_for_ga", None) is not None
        from_trl = type(self).compute_loss.__module__.startswith("trl.")
        if (
            declared
            or from_trl
            or self.args.context_parallel_size > 1
            or not self._loss_is_a_sum(True)
        ):
            return
        returned: list[tuple[Any, Any]] = []

        def note(module: Any, call: Any, output: Any) -> None:
            if isinstance(output, Mapping) and torch.is_tensor(loss := output.get("loss")):
                returned.append((loss, loss.clone()))

        with on_trial(model), model.register_forward_hook(note):
            one, two = (
                self.compute_loss(
                    model, self._prepare_inputs(dict(inputs)), num_items_in_batch=count
                )
                for count in torch.tensor([1, 2]).to(self.args.device)
            )
        uses_count = ((one - two).abs() > one.abs() / 100).sum()  # type: ignore[operator,union-attr]
        copies = [copy for loss, copy in returned if loss is two]
        altered = (copies[0] != two).sum() if copies else torch.ones_like(uses_count)
        dist.all_reduce(votes := torch.stack([uses_count, altered]).float())
        self._ignores_count, self._returns_the_models_loss = (not vote for vote in votes.tolist())

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self.args.world_size == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        fast, updates = (
            self._speed.distribution_strategy == "fast_ddp",
            self.accelerator.sync_gradients,
        )
        if fast:
            with self.accelerator.no_sync(model):
                loss = self._weighted_step(model, inputs, num_items_in_batch, updates)
            if updates:
                average_gradients(model)
            return loss
        return self._weighted_step(model, inputs, num_items_in_batch, updates)

    def _weighted_step(self, model: Any, inputs: Any, items: Any, is_last: bool) -> Any:
        if not self._shares_rows:
            return super().training_step(model, inputs, items)
        self._try_the_loss(model, inputs)
        with self._count_per_rank() as divides:
            items = items / self.args.world_size if divides and items is not None else items
            return self._scaled_step(model, inputs, items, is_last)

    def _scaled_step(self, model: Any, inputs: Any, items: Any, is_last: bool) -> Any:
        by_rows = self._last_batch_weight if is_last else 1.0
        if self._loss_is_a_sum(items is not None):
            weightless = items is not None and not by_rows
            return super().training_step(model, inputs, items + math.inf if weightless else items)

        weight = self._weight(inputs, by_rows)
        # The stock step divides a mean loss by this, whoever computed the loss. One process does
        # not, where it believes that the loss used the count.
        steps = 1 if self._ignores_count else self.current_gradient_accumulation_steps
        with (
            swapped(self, "current_gradient_accumulation_steps", steps / weight),
            swapped(self, "loss_is_scaled_for_ga", False),
        ):
            loss = super().training_step(model, inputs, None if self._ignores_count else items)
        return torch.where(weight > 0, loss, 0)  # The mean of no labels is NaN.

    def _loss_is_a_sum(self, has_count: bool) -> bool:
        """Whether the loss is divided by the labels of all ranks."""
        declared = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return bool(declared)
        claimed = (self.model_accepts_loss_kwargs and has_count) or self.compute_loss_func
        return bool(claimed) and not self._ignores_count

    def _weight(self, batch: Any, by_rows: float) -> torch.Tensor:
        """What turns the average of the ranks' mean losses into the mean over the global batch."""
        model: Any = stock_model(self.model)
        labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
        countable = labels is not None and not labels.is_floating_point()
        if model is None or not countable or "CTC" in type(model).__name__:
            return torch.tensor(by_rows).to(self.args.device)
        shifted = labels.dim() > 1 and model.can_generate() and not model.config.is_encoder_decoder
        mine = ((labels[..., 1:] if shifted else labels) != IGNORED_LABEL).sum().float()
        dist.all_reduce(total := mine.to(self.args.device, copy=True))
        weight: torch.Tensor = mine * self.args.world_size / total.clamp(min=1)
        return weight
