"""The trainer's steps under `--context_parallel_size`."""

from typing import Any

import torch
from accelerate.utils import recursively_apply

from optimum_gaudi_ext.parallel.groups import current_groups
from optimum_gaudi_ext.parallel.ulysses import join_slices
from optimum_gaudi_ext.training import context_checks
from optimum_gaudi_ext.training.context_parallel import sliced
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class SequenceStepMixin(GaudiTrainerBase):
    """The trainer sees whole batches, and only the model sees slices."""

    _passed_trial = False
    _whole_batch: Any = None  # In evaluation, where the stock step counts what it is handed.

    def _sequence_group(self, model: Any, inputs: Any) -> Any:
        if self.args.context_parallel_size == 1 or (groups := current_groups()) is None:
            return None
        context_checks.check_batch(inputs)
        if not self._passed_trial:
            context_checks.check_by_trial(self, model, groups.sequence)
            self._passed_trial = True
        return groups.sequence

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.args.context_parallel_size

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Each rank of a group counts the same whole rows, so the stock total is too large."""
        size = self.args.context_parallel_size
        whole = self._whole_batch
        count = super()._get_num_items_in_batch([whole] if whole else batch_samples, device)
        return count if size == 1 or count is None else count / size

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if (group := self._sequence_group(model, inputs)) is None:
            return super().training_step(model, inputs, num_items_in_batch)
        with sliced(inputs, group) as local:
            return super().training_step(model, local, num_items_in_batch)

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        if (group := self._sequence_group(model, inputs)) is None:
            return super().prediction_step(model, inputs, *positional, **keywords)
        self._whole_batch = inputs
        try:
            with sliced(inputs, group) as local:
                loss, logits, labels = super().prediction_step(
                    model, local, *positional, **keywords
                )
        finally:
            self._whole_batch = None
        if logits is not None:
            logits = recursively_apply(join_slices, logits, group, inputs["input_ids"].shape[1])
        return loss, logits, None if labels is None else inputs["labels"]
