"""Mends what the stock trainer leaves inexact in a model that it loads from a checkpoint."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints.engines import (
    load_renamed_weights,
    settle_ddp_buckets,
    stateless_optimizers_loadable,
    strip_compiled_prefix,
    uncompiled,
)
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class ReloadingMixin(GaudiTrainerBase):
    """Innermost, so that its extra step is counted nowhere."""

    _loading: str | None = None
    _ddp_is_new = False

    @contextlib.contextmanager
    def _loading_from(self, checkpoint: str | None) -> Iterator[None]:
        with (
            swapped(self, "_loading", checkpoint),
            uncompiled(self),
            contextlib.ExitStack() as stack,
        ):
            if self.model is not None and not hasattr(self.model, "_orig_mod"):
                stack.enter_context(
                    self.model.register_load_state_dict_pre_hook(strip_compiled_prefix)
                )
            yield

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._loading_from(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._ddp_is_new = self.args.world_size > 2 and self._speed.distribution_strategy == "ddp"

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with stateless_optimizers_loadable([self.optimizer] if self.accelerator.is_fsdp2 else []):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        with self._loading_from(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result
        if self._loading and missing and unexpected and isinstance(self.model, PreTrainedModel):
            found = load_renamed_weights(self.model, Path(self._loading), missing)
            if found == set(missing):
                return
        super()._issue_warnings_after_load(load_result)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._ddp_is_new:
            self._ddp_is_new = False
            spare = dict(inputs) if hasattr(inputs, "keys") else inputs  # The step pops labels.
            step = functools.partial(super().training_step, model, spare, num_items_in_batch)
            settle_ddp_buckets(model, step)
        return super().training_step(model, inputs, num_items_in_batch)
