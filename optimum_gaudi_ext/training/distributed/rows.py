"""Gives each record of a global batch to one rank. Stock repeats some to fill the last one."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import BatchSampler, SequentialSampler
from transformers.trainer_pt_utils import find_batch_size

from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL
from optimum_gaudi_ext.parallel.data_ranks import DataRank, SharedBatches
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training.distributed.context_parallel import refuse


class _AlreadyShared(BatchSamplerShard):  # type: ignore[misc]
    """Accelerate's own would drop a short batch that is not the epoch's last."""

    def __iter__(self) -> Iterator[list[int]]:
        yield from self.batch_sampler


class RowSharing:
    """It does nothing in one process, or where rows are laid out in another way."""

    def __init__(self, args: Any, accelerator: Any, tensor_parallel: bool) -> None:
        self._args, self._accelerator = args, accelerator
        self._is_alone = args.world_size == 1
        own_layout = args.parallelism_config or accelerator.split_batches or tensor_parallel
        self.is_on = self.is_possible = args.world_size > 1 and not own_layout
        size = args.context_parallel_size
        self.data_rank = DataRank(args.process_index // size, args.world_size // size)
        self._records: int | None = None  # In an epoch, where we share them out ourselves.
        self.step_rows: int | None = None  # If set, a step's last batch has those that are left.
        self.last_batch_weight = 1.0
        self.last_batch_is_short = False  # All ranks know this of the step's last micro-batch.
        self._sizes: list[int | None] = []  # The rows of the step's micro-batches, on all ranks.
        self._idle_ranks = 0  # Those with no row of its last one.

    def for_training(self, loader: Any) -> None:
        self._records = None
        if (shard := self._shard_of(loader)) is not None:
            self._records = 0 if shard.drop_last else len(shard.batch_sampler.sampler)
            shard.batch_sampler = SharedBatches(
                shard.batch_sampler, self.data_rank, lambda: not self.is_on, self.step_rows
            )
            shard.num_processes, shard.process_index, shard.even_batches = 1, 0, False
            shard.__class__ = _AlreadyShared

    @property
    def shares_records(self) -> bool:
        """Whether we lay out the rows of the last training loader."""
        return self._records is not None

    def for_evaluation(self, loader: Any) -> None:
        """The ranks of a sequence group need the same rows."""
        if self._args.context_parallel_size > 1:
            shard = self._shard_of(loader)
            shard.num_processes, shard.process_index = self.data_rank.size, self.data_rank.rank

    def _shard_of(self, loader: Any) -> Any:
        shard = getattr(loader, "batch_sampler", None)
        plain = isinstance(shard, BatchSamplerShard) and type(shard.batch_sampler) is BatchSampler
        if self.is_on and plain:
            return shard
        if self._args.context_parallel_size > 1:
            refuse("an iterable dataset, batch_rebalance, dispatch_batches or split_batches")
        return None

    def begin_step(self) -> None:
        self._sizes, self._idle_ranks, self.last_batch_weight = [], 0, 1.0
        self.last_batch_is_short = False

    def real_batch(self, batch: Any, batch_size: int) -> Any:
        """A training batch, without the rows that were repeated."""
        return self._real_part(batch, batch_size) if self.is_on else batch

    def note_taken(self, batches: list[Any]) -> None:
        """A subclass may have made other micro-batches of those that it fetched."""
        if self._is_alone:
            self._sizes = list(map(_rows_in, batches)) if len(batches) > 1 else []
        elif len(batches) != len(self._sizes):
            self._sizes = []

    @property
    def is_idle(self) -> bool:
        """Whether this rank has no record of the step's last micro-batch."""
        return not self.last_batch_weight

    def size_weight(self, place: int) -> float:
        """A micro-batch's rows, against the mean of its step's."""
        sizes = list(filter(None, self._sizes))
        is_known = place < len(sizes) == len(self._sizes)
        return sizes[place] * len(sizes) / sum(sizes) if is_known else 1.0

    def batch_share(self, accumulation: int, is_last: bool) -> float:
        """What makes the ranks' average a mean over the step's micro-batches that have rows."""
        if is_last and self.is_idle:
            return 0.0
        return 1 / (accumulation - self._idle_ranks / self.data_rank.size)

    def _real_part(self, batch: Any, size: int) -> Any:
        if self._records is None:  # A stream, which Accelerate has filled.
            mine, left = self._real_rows_of_filled(batch, size)
            batch = _first_rows(batch, max(mine, 1)) if left else batch
        else:
            is_last = self._accelerator.gradient_state.end_of_dataloader
            whole, step_rows = size * self.data_rank.size, self.step_rows or 0
            of_epoch = self._records % (step_rows or whole) if is_last else 0
            ends_step = (len(self._sizes) + 1) * whole > step_rows
            left = (of_epoch or step_rows * ends_step) % whole
            mine = self.data_rank.real_rows(left, size)
        self.last_batch_weight = mine * self.data_rank.size / left if left else 1.0
        ranks, self.last_batch_is_short = self.data_rank.size, bool(left)
        self._sizes.append(left or size * ranks)
        self._idle_ranks = max(ranks - math.ceil(left / size), 0) if left else 0
        return batch if mine or not left else _without_labels(batch)

    def real_evaluation_batch(self, batch: Any) -> tuple[Any, float] | None:
        """A last batch without its repeated rows, and its weight. None if it has none."""
        loader, size = (
            self._accelerator.gradient_state.active_dataloader,
            self._args.eval_batch_size,
        )
        batches = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        in_order = isinstance(getattr(batches, "sampler", None), SequentialSampler)
        if in_order and (left := self._rows_left()) and find_batch_size(batch) != size:
            # The collator merges or doubles rows, so they can't be cut from its result.
            mine, data = self.data_rank.real_rows(left, size), loader.dataset
            first = len(data) - left + (self.data_rank.rank * size if mine else 0)
            records = [data[index] for index in range(first, first + max(mine, 1))]
            real = send_to_device(loader.collate_fn(records), self._args.device)
        else:
            mine, left = self._real_rows_of_filled(batch, size)
            if not left:
                return None
            real = _first_rows(batch, max(mine, 1))
        return real if mine else _without_labels(real), mine * self.data_rank.size / left

    def unequal_gathers(self) -> swapped:
        """Around a short batch. A trainer may gather a value for each row, as TRL's do to log."""
        stock, device = self._accelerator.gather, self._args.device

        def gather(values: torch.Tensor) -> Any:
            if not values.dim():
                return stock(values)
            sizes = stock(torch.tensor([len(values)]).to(device)).tolist()
            filler = values.new_zeros(max(sizes) - len(values), *values.shape[1:])
            parts = stock(torch.cat([values, filler])).tensor_split(len(sizes))
            return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

        return swapped(
            self._accelerator, "gather", lambda tensor: recursively_apply(gather, tensor)
        )

    def gather_once_per_group(self, values: Any) -> Any:
        """Under context parallelism, the ranks of a group hold the same results."""

        def once(gathered: torch.Tensor) -> Any:
            shape = (self.data_rank.size, self._args.context_parallel_size, -1)
            return gathered.unflatten(0, shape)[:, 0].flatten(0, 1)[: self._rows_left() or None]

        return recursively_apply(once, self._accelerator.gather(values))

    def _rows_left(self) -> int:
        """The real rows of the global batch if Accelerate may have filled it, else 0."""
        state = self._accelerator.gradient_state
        return int(max(state.remainder, 0)) if state.end_of_dataloader else 0

    def _real_rows_of_filled(self, batch: Any, batch_size: int) -> tuple[int, int]:
        """This rank's and all ranks'. The second is 0 if the batch was not filled."""
        values = batch.values() if isinstance(batch, Mapping) else ()
        sizes = {len(value) for value in values if getattr(value, "ndim", 0)}
        left = self._rows_left()
        # A collator that merges or doubles rows leaves nothing that could be cut.
        most = max(batch_size, self._args.train_batch_size, self._args.eval_batch_size)
        if len(sizes) != 1 or (size := sizes.pop()) > most or left >= size * self.data_rank.size:
            return 0, 0
        return self.data_rank.real_rows(left, size), left


def _rows_in(batch: Any) -> int | None:
    """By its tokens, if it has any: images may come as a list of all their patches."""
    rows: int | None = find_batch_size(
        batch.get("input_ids", batch) if isinstance(batch, Mapping) else None
    )
    return rows


def _first_rows(batch: Mapping[str, Any], rows: int) -> dict[str, Any]:
    return {
        key: value[:rows] if getattr(value, "ndim", 0) else value for key, value in batch.items()
    }


def _without_labels(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    batch = dict(batch)
    for key in {"labels", "shift_labels"} & batch.keys():
        batch[key] = torch.full_like(batch[key], IGNORED_LABEL)
    return batch
