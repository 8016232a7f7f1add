"""The trainers of a job."""

from dataclasses import replace
from typing import Any

from torch.nn.functional import pad
from transformers.integrations.integration_utils import TensorBoardCallback

from optimum_gaudi_ext.finetune.output.provenance import Provenance, ProvenanceWriter
from optimum_gaudi_ext.finetune.output.publishing import PublicTensorBoard
from optimum_gaudi_ext.modeling.host_copies import note_move, on_the_host
from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL
from optimum_gaudi_ext.training.trainer import GaudiTrainer
from optimum_gaudi_ext.training.traits import TrainerTraits


class JobTrainer(GaudiTrainer):
    """Writes the job's provenance into each checkpoint, and publishes no path of this machine."""

    gaudi_traits = TrainerTraits(unpublished_files=("training_args.bin",))  # It holds paths.

    def __init__(self, provenance: Provenance, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.add_callback(ProvenanceWriter(provenance, lambda: self.gaudi_plan.mode))
        if self.args.push_to_hub and self.pop_callback(TensorBoardCallback):
            self.add_callback(PublicTensorBoard)


class FullBatchTrainer(JobTrainer):
    """Fills a short batch with rows of padding, since its shape would be compiled once more.

    It does so on the way into the model. By then the rows have been counted, and shared out.
    """

    gaudi_traits = replace(JobTrainer.gaudi_traits, fills_batches=True)
    _rows = 0

    def training_step(self, *positional: Any, **keywords: Any) -> Any:
        self._rows = self._full(self._train_batch_size, self.train_dataset)
        return super().training_step(*positional, **keywords)

    def prediction_step(self, *positional: Any, **keywords: Any) -> Any:
        self._rows = self._full(self.args.eval_batch_size, self.eval_dataset)
        return super().prediction_step(*positional, **keywords)

    def _full(self, size: int, data: Any) -> int:
        ranks = self.args.world_size if self.accelerator.split_batches else 1
        return min(size // ranks, len(data))

    def _prepare_inputs(self, inputs: Any) -> Any:
        batch = super()._prepare_inputs(inputs)
        if (missing := self._rows - len(batch["input_ids"])) <= 0:
            return batch
        filled = {}
        for key, rows in batch.items():
            filler = IGNORED_LABEL if key == "labels" else 0
            original = pad(on_the_host(rows), (0, 0, 0, missing), value=filler)
            filled[key] = original.to(rows.device)
            if original.is_cpu and not rows.is_cpu:  # By that copy, its padding is known.
                note_move(original, filled[key])
        return filled
