"""Makes the evaluation of several processes give the metrics of one with the global batch."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import nested_truncate
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, has_length

from optimum_gaudi_ext.training.data_parallel import (
    DataParallelMixin,
    first_rows,
    without_labels,
)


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
        if not (self._shares_rows and isinstance(self, Seq2SeqTrainer)) or not has_length(
            dataloader
        ):
            return loop()

        # That trainer gathers without cutting off the rows that filled the last batch.
        def cut(values: Any) -> Any:
            concatenated = values is not None and self.args.eval_do_concat_batches
            return (
                nested_truncate(values, self.num_examples(dataloader)) if concatenated else values
            )

        def on_real_rows(found: EvalPrediction) -> Any:
            parts = {name: cut(getattr(found, name)) for name in ("inputs", "losses")}
            return compute_metrics(
                EvalPrediction(cut(found.predictions), cut(found.label_ids), **parts)
            )

        compute_metrics: Any = self.compute_metrics
        if compute_metrics and not self.args.batch_eval_metrics:
            self.compute_metrics = on_real_rows
        try:
            output = loop()
        finally:
            self.compute_metrics = compute_metrics
        return output._replace(predictions=cut(output.predictions), label_ids=cut(output.label_ids))

    def _evaluation_gather(self) -> Any:
        sliced = self.args.context_parallel_size > 1
        return self._gather_once_per_group if sliced else self.gather_function

    def _gather_once_per_group(self, values: Any) -> Any:
        def once(gathered: torch.Tensor) -> Any:
            shape = (self._share.size, self.args.context_parallel_size, -1)
            return gathered.unflatten(0, shape)[:, 0].flatten(0, 1)[: self._rows_left() or None]

        return recursively_apply(once, self.accelerator.gather(values))

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *positional: Any, **keywords: Any
    ) -> Any:
        def step(batch: Any, loss_only: bool) -> Any:
            return parent(model, batch, loss_only, *positional, **keywords)

        parent = super().prediction_step
        if not self._shares_rows:
            return step(inputs, prediction_loss_only)
        self._try_the_loss(model, inputs)
        mine, left = self._real_rows_of_filled(inputs)
        loss, *outputs = step(inputs, prediction_loss_only)
        if loss is None:
            return loss, *outputs

        by_rows, generated = 1.0, self._generates and not prediction_loss_only
        if left:  # Gathering needs the full batch, and the loss needs the real rows alone.
            inputs = first_rows(inputs, mine) if mine else without_labels(first_rows(inputs, 1))
            loss, by_rows, generated = step(inputs, True)[0], mine * self._share.size / left, False
        if generated or not self._loss_is_a_sum("labels" in inputs):
            weight = self._weight(inputs, by_rows)
            loss = torch.where(weight > 0, loss * weight, 0)
        # Every rank reports the global batch's loss, so it does not matter whose rows are cut.
        dist.all_reduce(loss := loss.float().clone())
        return loss / self.args.world_size, *outputs
