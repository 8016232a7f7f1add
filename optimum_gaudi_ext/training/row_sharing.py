"""Gives each row of a global batch to one rank. Stock repeats rows to fill the last one."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader

from optimum_gaudi_ext.parallel.shares import Share, SharedBatches
from optimum_gaudi_ext.training.bucket_collator import IGNORED_LABEL
from optimum_gaudi_ext.training.context_checks import refuse
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class RowSharingMixin(GaudiTrainerBase):
    """With one process, each method only calls its parent."""

    _rows_per_epoch: int | None = None  # Known where we share the rows out ourselves.
    _last_batch_weight = 1.0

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


def first_rows(batch: Mapping[str, Any], rows: int) -> dict[str, Any]:
    return {
        key: value[:rows] if getattr(value, "ndim", 0) else value for key, value in batch.items()
    }


def without_labels(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    batch = dict(batch)
    for key in {"labels", "shift_labels"} & batch.keys():
        batch[key] = torch.full_like(batch[key], IGNORED_LABEL)
    return batch
