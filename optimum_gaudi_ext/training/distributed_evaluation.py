"""Makes the evaluation of several processes give the metrics of one with the global batch."""

import functools
from collections.abc import Sized
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import DataLoader, SequentialSampler
from transformers.trainer_pt_utils import find_batch_size, nested_truncate
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.data_parallel import DataParallelMixin
from optimum_gaudi_ext.training.row_sharing import first_rows, without_labels


class DistributedEvaluationMixin(DataParallelMixin):
    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        return self._by_data_rank(super().get_eval_dataloader(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self._by_data_rank(super().get_test_dataloader(test_dataset))

    def _by_data_rank(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """The ranks of a sequence group need the same rows."""
        if self.args.context_parallel_size > 1:
            shard = self._shard_of(loader)
            shard.num_processes, shard.process_index = self._share.size, self._share.rank
        return loader

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> EvalLoopOutput:
        loop = functools.partial(super().evaluation_loop, dataloader, *positional, **keywords)
        dataset = getattr(dataloader, "dataset", None)
        if not (
            self._shares_rows and isinstance(self, Seq2SeqTrainer) and isinstance(dataset, Sized)
        ):
            return loop()

        # That trainer gathers without cutting off the rows that filled the last batch.
        def cut(values: Any) -> Any:
            concatenated = values is not None and self.args.eval_do_concat_batches
            return nested_truncate(values, len(dataset)) if concatenated else values

        def on_real_rows(found: EvalPrediction) -> Any:
            parts = {name: cut(getattr(found, name)) for name in ("inputs", "losses")}
            return compute_metrics(
                EvalPrediction(cut(found.predictions), cut(found.label_ids), **parts)
            )

        compute_metrics: Any = self.compute_metrics
        at_the_end = compute_metrics and not self.args.batch_eval_metrics
        with swapped(self, "compute_metrics", on_real_rows if at_the_end else compute_metrics):
            output = loop()
        return output._replace(predictions=cut(output.predictions), label_ids=cut(output.label_ids))

    def _evaluation_gather(self) -> Any:
        sliced = self.args.context_parallel_size > 1
        return self._gather_once_per_group if sliced else self.gather_function

    def _gather_once_per_group(self, values: Any) -> Any:
        def once(gathered: torch.Tensor) -> Any:
            shape = (self._share.size, self.args.context_parallel_size, -1)
            return gathered.unflatten(0, shape)[:, 0].flatten(0, 1)[: self._rows_left() or None]

        return recursively_apply(once, self.accelerator.gather(values))

    def _real_batch(self, batch: Any) -> tuple[Any, int, int]:
        """The batch without repeated rows, but at least one; then this rank's and all real rows."""
        loader, size = self.accelerator.gradient_state.active_dataloader, self.args.eval_batch_size
        batches = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        in_order = isinstance(getattr(batches, "sampler", None), SequentialSampler)
        if in_order and (left := self._rows_left()) and find_batch_size(batch) != size:
            # The collator merges or doubles rows, so they can't be cut from its result.
            mine, data = self._share.real_rows(left, size), loader.dataset
            first = len(data) - left + (self._share.rank * size if mine else 0)
            rows = [data[index] for index in range(first, first + max(mine, 1))]
            return send_to_device(loader.collate_fn(rows), self.args.device), mine, left
        mine, left = self._real_rows_of_filled(batch)
        return first_rows(batch, max(mine, 1)) if left else batch, mine, left

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *positional: Any, **keywords: Any
    ) -> Any:
        def step(batch: Any, loss_only: bool) -> Any:
            with self._count_per_rank():
                return parent(model, batch, loss_only, *positional, **keywords)

        parent = super().prediction_step
        if not self._shares_rows:
            return parent(model, inputs, prediction_loss_only, *positional, **keywords)
        self._try_the_loss(model, inputs)
        loss, *outputs = step(inputs, prediction_loss_only)
        if loss is None:
            return loss, *outputs

        by_rows, generated = 1.0, self._generates and not prediction_loss_only
        # Gathering needs the full batch, and the loss needs the real rows alone.
        real, mine, left = self._real_batch(inputs)
        if left:
            inputs = real if mine else without_labels(real)
            loss, by_rows, generated = step(inputs, True)[0], mine * self._share.size / left, False
            loss = loss if mine else torch.zeros_like(loss)
        if generated or not self._loss_is_a_sum("labels" in inputs):
            weight = self._weight(inputs, by_rows)
            loss = torch.where(weight > 0, loss * weight, 0)
        # Every rank reports the global batch's loss, so it does not matter whose rows are cut.
        dist.all_reduce(loss := loss.float().clone())
        return loss / self.args.world_size, *outputs
