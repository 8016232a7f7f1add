"""Weights the ranks' losses so that their average is the loss of one process."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from optimum_gaudi_ext.modeling.host_copies import surely_labelled
from optimum_gaudi_ext.modeling.introspection import (
    IGNORED_LABEL,
    dry_run,
    shifts_labels,
    stock_model,
)
from optimum_gaudi_ext.parallel.fast_ddp import average_gradients
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training.distributed.context_parallel import ContextParallel, refuse
from optimum_gaudi_ext.training.distributed.rows import RowSharing
from optimum_gaudi_ext.training.loss_facts import Loss


class Scaling(NamedTuple):
    """What one rank's step is to do: use this label count, and divide a mean loss by `divisor`."""

    labels: Any
    divisor: Any = None
    weight: torch.Tensor | None = None
    is_labelled: bool = False  # Whether the batch is known to have a label.

    def result(self, loss: torch.Tensor) -> torch.Tensor:
        """The mean of no labels is NaN."""
        return loss if self.weight is None else torch.where(self.weight > 0, loss, 0)


class RankBalance:
    """It does nothing in one process."""

    def __init__(self, args: Any, accelerator: Any, tensor_parallel: bool) -> None:
        self._args, self._accelerator = args, accelerator
        self.size: int = args.world_size
        self.rows = RowSharing(args, accelerator, tensor_parallel)
        self.sequences = ContextParallel(args, accelerator.mixed_precision != "no")
        others = args.parallelism_config or tensor_parallel or args.n_gpu > 1
        self.splits_rows = bool(others or args.context_parallel_size > 1)
        self._is_one_card = args.world_size == 1 and not self.splits_rows
        self._is_one_card &= args.device.type == "hpu"
        self._ignores_count: bool | None = None  # Whether the loss takes the count to no effect.
        self._gathers_loss = self._has_counted = False
        self.skips_factor = False  # Whether the stock loss must not be multiplied by the ranks.
        self.has_own_step = False  # Whether a subclass's `training_step` leaves the stock one out.
        # If not, the ranks have unequal numbers of micro-batches, and can't meet in each of them.
        self.step_is_even = True

    def adapt_to(self, loss: Loss) -> None:
        """A `compute_loss` that is handed the label count may do anything with it.

        No trial call can tell what, so it gets the stock Trainer's batches and scaling.
        """
        declared = loss.scales_for_ranks or loss.declared_sum is not None
        is_known = loss.is_stock or declared or not (loss.takes_count or loss.has_function)
        self.rows.is_on = self.rows.is_possible and is_known and not self.has_own_step

    @property
    def factor(self) -> int:
        """A loss that is divided by all ranks' labels is multiplied by this afterwards."""
        is_applied = self._args.average_tokens_across_devices and not self.skips_factor
        return self.size if is_applied else 1

    def note_own_step(self) -> None:
        """After its first micro-batch. Only the stock step applies our weights and slices."""
        if self._args.context_parallel_size > 1:
            refuse("a training_step that does not call the stock one")
        if self.rows.is_idle:
            raise GaudiError(
                "This trainer's training_step does not call the stock one, and its first step "
                "leaves a rank without a record. Pass --dataloader_drop_last, or use fewer ranks."
            )
        self.has_own_step, self.rows.is_on = True, False

    def count_labels(self, batches: list[Any], count: Callable[[list[Any]], Any]) -> Any:
        self._has_counted = True
        if self._ignores_count or not all(isinstance(batch, Mapping) for batch in batches):
            return None
        # Each rank of a sequence group counts the same whole rows.
        ranks, whole = self._args.context_parallel_size, self.sequences.whole_batch
        ranks *= self._args.world_size if self.skips_factor else 1
        total = count([whole] if whole else batches)
        return total if total is None or ranks == 1 else total / ranks

    def one_all_reduce(self, wrapped: Any, fast_ddp: bool, updates: bool) -> Any:
        """Around a micro-batch's backward pass."""
        return self._averaged_at_the_end(wrapped, updates) if fast_ddp else nullcontext()

    @contextmanager
    def _averaged_at_the_end(self, wrapped: Any, updates: bool) -> Iterator[None]:
        with self._accelerator.no_sync(wrapped):
            yield
        if updates:
            average_gradients(wrapped)

    @contextmanager
    def scaling(
        self, loss: Loss, batch: Any, count: Any, accumulation: int, updates: bool, place: int
    ) -> Iterator[Scaling]:
        """Around the forward and backward pass of the micro-batch at this `place` in its step."""
        is_labelled = False
        if torch.is_tensor(count) and not loss.is_split:
            if count.is_cpu:
                is_labelled = not loss.is_cut and bool(count)
            elif surely_labelled(_labels_of(batch)):
                is_labelled = "shift_labels" not in batch
            count = count if is_labelled else count.clamp(min=1)
        is_mean = (count is None or loss.declared_sum is False) and loss.is_mean_of_rows
        by_size = self.rows.size_weight(place) if is_mean and not loss.declared_sum else 1.0
        if not self.rows.is_on:
            # It would multiply the loss by 1 on the card.
            with swapped(self, "skips_factor", self._is_one_card and loss.is_stock):
                divisor = None if by_size == 1 else accumulation / by_size
                yield Scaling(count, divisor, is_labelled=is_labelled)
            return
        self._measure(loss, batch)
        by_rows = self.rows.last_batch_weight if updates else 1.0
        with self._count_per_rank(loss) as divides:
            if count is not None and divides:
                count = count / self._args.world_size
            if self._is_a_sum(loss, count is not None):
                yield Scaling(count + math.inf if count is not None and not by_rows else count)
            else:
                weight = self._weight(loss.model, batch if self.step_is_even else None, by_rows)
                # One process does not divide by the steps, where it believes the count was used.
                count, steps = (None, 1) if self._ignores_count else (count, accumulation)
                yield Scaling(count, steps / by_size / weight, weight)

    def evaluate(
        self, step: Callable[[Any, bool], Any], loss: Loss, batch: Any, loss_only: bool
    ) -> Any:
        """Run `step(batch, loss_only)`, and give every rank the loss of the global batch."""
        if self.rows.is_on:
            self._measure(loss, batch)
        by_rows, self._has_counted = 1.0, False
        with self._count_per_rank(loss):
            value, *outputs = self.sequences.evaluate(step, loss.wrapped, batch, loss_only)
            self._gathers_loss = value is not None
            if value is None or not self.rows.is_on:
                return value, *outputs
            # Gathering needs the full batch, and the loss needs the real rows alone.
            if real := self.rows.real_evaluation_batch(batch):
                batch, by_rows = real
                with self.rows.unequal_gathers():
                    value = self.sequences.evaluate(step, loss.wrapped, batch, True)[0]
                value = value if by_rows else torch.zeros_like(value)
        # A step that generates, or a subclass's own, may take its mean without the count.
        if not self._has_counted or not self._is_a_sum(loss, _labels_of(batch) is not None):
            weight = self._weight(loss.model, batch, by_rows)
            value = torch.where(weight > 0, value * weight, 0)
        dist.all_reduce(value := value.float().clone())
        return value / self._args.world_size, *outputs

    def gather_function(self, stock: Any, generates: bool) -> Any:
        """The Seq2SeqTrainer's own keeps the rows that filled the last batch."""
        if self._args.context_parallel_size > 1:
            return self.rows.gather_once_per_group
        may_be_filled = self.rows.is_on or (self._args.shape_buckets and not generates)
        keeps_them = stock == self._accelerator.gather
        return self._gather_real_rows if may_be_filled and keeps_them else stock

    def _gather_real_rows(self, values: Any) -> Any:
        """But for the loss: in one process, that trainer counts a short last batch in full."""
        is_loss, self._gathers_loss = self._gathers_loss, False
        return (self._accelerator.gather if is_loss else self._accelerator.gather_for_metrics)(
            values
        )

    @contextmanager
    def _count_per_rank(self, loss: Loss) -> Iterator[bool]:
        """Ranks' gradients are averaged, so a summed loss needs the factor of their number.

        Stock multiplies the whole loss, router losses too, and only in its own `compute_loss`. We
        divide the label count instead, where we know that nothing else applies the factor.
        Yields whether the count is to be divided.
        """
        if not (self.rows.is_on and self._args.average_tokens_across_devices and loss.is_stock):
            yield False
            return
        with swapped(self, "skips_factor", True):
            yield True

    def _measure(self, loss: Loss, batch: Any) -> None:
        """Stock takes any `**kwargs` to mean that the loss is divided by `num_items_in_batch`.

        Of a user's own module or function that may be untrue, and its mean needs a weight instead.
        """
        if self._ignores_count is not None or _labels_of(batch) is None:
            return
        self._ignores_count = False
        declared = loss.declared_sum is not None or not loss.is_stock or loss.is_rescaled
        if declared or self._args.context_parallel_size > 1 or not self._is_a_sum(loss, True):
            return
        with dry_run(loss.wrapped):
            counts = torch.tensor([1, 2]).to(self._args.device)
            one, two = (loss.compute(dict(batch), count) for count in counts)
        dist.all_reduce(uses_count := ((one - two).abs() > one.abs() / 100).sum().float())
        self._ignores_count = not uses_count.item()

    def _is_a_sum(self, loss: Loss, has_count: bool) -> bool:
        """Whether the loss is divided by the labels of all ranks."""
        if loss.declared_sum is not None:
            return loss.declared_sum
        return ((loss.takes_count and has_count) or loss.has_function) and not self._ignores_count

    def _weight(self, model: Any, batch: Any, by_rows: float) -> torch.Tensor:
        """What turns the average of the ranks' mean losses into the mean over the global batch."""
        model, labels = stock_model(model), _labels_of(batch)
        countable = torch.is_tensor(labels) and not labels.is_floating_point()
        if model is None or not countable or hasattr(model.config, "ctc_loss_reduction"):
            return torch.tensor(by_rows).to(self._args.device)
        shifted = labels.dim() > 1 and shifts_labels(model)
        mine = ((labels[..., 1:] if shifted else labels) != IGNORED_LABEL).sum().float()
        dist.all_reduce(total := mine.to(self._args.device, copy=True))
        weight: torch.Tensor = mine * self._args.world_size / total.clamp(min=1)
        return weight


def _labels_of(batch: Any) -> Any:
    return batch.get("labels") if isinstance(batch, Mapping) else None
