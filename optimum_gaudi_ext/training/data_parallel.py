"""Makes several processes compute what one would with the global batch.

Stock repeats rows to fill the last batch and counts them, and it averages the ranks' mean losses
even where their label counts differ.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader
from transformers.trainer import Trainer

from optimum_gaudi_ext.parallel.fast_ddp import average_gradients
from optimum_gaudi_ext.parallel.shares import Share, SharedBatches
from optimum_gaudi_ext.training.bucket_collator import IGNORED_LABEL
from optimum_gaudi_ext.training.context_checks import refuse
from optimum_gaudi_ext.training.models import on_trial, stock_model
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class DataParallelMixin(GaudiTrainerBase):
    """With one process, each method only calls its parent."""

    _rows_per_epoch: int | None = None  # Known where we share the rows out ourselves.
    _last_batch_weight = 1.0
    _ignores_count: bool | None = None  # Whether the loss takes `num_items_in_batch` to no effect.

    @property
    def _share(self) -> Share:
        size = self.args.context_parallel_size
        return Share(self.args.process_index // size, self.args.world_size // size)

    @property
    def _shares_rows(self) -> bool:
        """Tensor parallelism and `split_batches` lay rows out in their own ways."""
        own_layout = self.args.parallelism_config or self.accelerator.split_batches
        return self.args.world_size > 1 and not own_layout and self.get_tp_size() == 1

    def get_train_dataloader(self) -> DataLoader[Any]:
        loader = super().get_train_dataloader()
        self._rows_per_epoch = None
        if shard := self._shard_of(loader):
            self._rows_per_epoch = 0 if shard.drop_last else len(shard.batch_sampler.sampler)
            shard.batch_sampler = SharedBatches(shard.batch_sampler, self._share)
            shard.num_processes, shard.process_index, shard.even_batches = 1, 0, False
        return loader

    def _shard_of(self, loader: Any) -> Any:
        shard = getattr(loader, "batch_sampler", None)
        if (
            self._shares_rows
            and isinstance(shard, BatchSamplerShard)
            and type(shard.batch_sampler) is BatchSampler
        ):
            return shard
        if self.args.context_parallel_size > 1:
            refuse("an iterable dataset, batch_rebalance, dispatch_batches or split_batches")
        return None

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        if self._shares_rows:
            epoch_iterator = map(self._real_part, itertools.islice(epoch_iterator, num_batches))
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _real_part(self, batch: Any) -> Any:
        self._last_batch_weight = 1.0
        if self._rows_per_epoch is None:  # A stream, which Accelerate has filled.
            mine, left = self._real_rows_of_filled(batch)
            batch = first_rows(batch, max(mine, 1)) if left else batch
        else:
            size, is_last = (
                self._train_batch_size,
                self.accelerator.gradient_state.end_of_dataloader,
            )
            left = self._rows_per_epoch % (size * self._share.size) if is_last else 0
            mine = self._share.real_rows(left, size)
        if not left:
            return batch
        self._last_batch_weight = mine * self._share.size / left
        return batch if mine else without_labels(batch)

    def _rows_left(self) -> int:
        """The real rows of the global batch if Accelerate may have filled it, else 0."""
        state = self.accelerator.gradient_state
        return int(max(state.remainder, 0)) if state.end_of_dataloader else 0

    def _real_rows_of_filled(self, batch: Any) -> tuple[int, int]:
        """This rank's and all ranks'. The second is 0 if the batch was not filled."""
        values = batch.values() if isinstance(batch, Mapping) else ()
        sizes, left = (
            {len(value) for value in values if getattr(value, "ndim", 0)},
            self._rows_left(),
        )
        # A collator that merges or doubles rows leaves nothing that could be cut.
        most = max(self._train_batch_size, self.args.eval_batch_size)
        if len(sizes) != 1 or (size := sizes.pop()) > most or left >= size * self._share.size:
            return 0, 0
        return self._share.real_rows(left, size), left

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        return (
            None if self._ignores_count else super()._get_num_items_in_batch(batch_samples, device)
        )

    def _try_the_loss(self, model: Any, inputs: Any) -> None:
        """Stock takes any `**kwargs` to mean that the loss is divided by `num_items_in_batch`.

        Of many models that is untrue, and it would then multiply their mean by the ranks.
        """
        if self._ignores_count is not None or "labels" not in inputs:
            return
        self._ignores_count = False
        declared = (
            getattr(self, "loss_is_scaled_for_ga", None) is not None or self.compute_loss_func
        )
        known = (
            type(self).compute_loss.__module__.startswith("trl.")
            or self.args.context_parallel_size > 1
        )
        if declared or known or not self.model_accepts_loss_kwargs:
            return
        with on_trial(model):
            one, two = (
                self.compute_loss(model, dict(inputs), num_items_in_batch=count)
                for count in torch.tensor([1, 2]).to(self.args.device)
            )
        dist.all_reduce(uses_count := ((one - two).abs() > one.abs() / 100).sum().float())  # type: ignore[operator,union-attr]
        self._ignores_count = not uses_count.item()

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
        if self._shares_rows:
            self._try_the_loss(model, inputs)
            items = None if self._ignores_count else items
        if not self._shares_rows or self._loss_is_a_sum(items is not None):
            return super().training_step(model, inputs, items)
        weight = self._weight(inputs, self._last_batch_weight if is_last else 1.0)
        # The stock step divides a mean loss by this, whoever computed the loss. One process does
        # not, where it believes that the loss used the count.
        steps: Any = self.current_gradient_accumulation_steps
        divisor: Any = (1 if self._ignores_count else steps) / weight
        self.current_gradient_accumulation_steps = divisor
        try:
            loss = super().training_step(model, inputs, items)
        finally:
            self.current_gradient_accumulation_steps = steps
        return torch.where(weight > 0, loss, 0)  # The mean of no labels is NaN.

    def _loss_is_a_sum(self, has_count: bool) -> bool:
        """Whether the loss is divided by the labels of all ranks, as stock then arranges."""
        declared = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return bool(declared)
        has_count = has_count and not self._ignores_count
        return (self.model_accepts_loss_kwargs and has_count) or self.compute_loss_func is not None

    def _weight(self, batch: Any, by_rows: float) -> torch.Tensor:
        """What turns the average of the ranks' mean losses into the mean over the global batch."""
        model: Any = self.model and stock_model(self.model)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        stock_loss = model is not None and type(self).compute_loss is Trainer.compute_loss
        if (
            not stock_loss
            or labels is None
            or labels.is_floating_point()
            or "CTC" in type(model).__name__
        ):
            return torch.tensor(by_rows).to(self.args.device)
        shifted = labels.dim() > 1 and model.can_generate() and not model.config.is_encoder_decoder
        mine = ((labels[..., 1:] if shifted else labels) != IGNORED_LABEL).sum().float()
        dist.all_reduce(total := mine.to(self.args.device, copy=True))
        weight: torch.Tensor = mine * self.args.world_size / total.clamp(min=1)
        return weight


def first_rows(batch: Mapping[str, Any], rows: int) -> dict[str, Any]:
    return {
        key: value[:rows] if getattr(value, "ndim", 0) else value for key, value in batch.items()
    }


def without_labels(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    batch = dict(batch)
    for key in {"labels", "shift_labels"} & batch.keys():
        if not batch[key].is_floating_point():
            batch[key] = torch.full_like(batch[key], IGNORED_LABEL)
    return batch
