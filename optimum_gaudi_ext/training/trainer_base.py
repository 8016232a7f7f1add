"""What the parts of the trainer mixin share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import Speed
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.models import trial_tolerance
from optimum_gaudi_ext.training.trainer_planner import TrainerPlanner

if TYPE_CHECKING:
    from transformers.trainer import Trainer as _StockTrainer
else:
    _StockTrainer = object


class GaudiTrainerBase(_StockTrainer):
    args: GaudiTrainingArguments
    gaudi_config: GaudiConfig
    gaudi_plan: Plan
    _planner: TrainerPlanner
    _speed: Speed
    _resumed: Path | None = None  # The checkpoint that this call of `train()` goes on from.
    _fitted_buckets: dict[tuple[int, bool], tuple[Any, Any]]

    def _trial_tolerance(self) -> float:
        return trial_tolerance(self.model, self.accelerator.mixed_precision != "no")

    def _is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.model, "config", None), "is_encoder_decoder", False))

    def _evaluation_gather(self) -> Any:
        """What gathers one batch's results from all processes."""
        return self.gather_function

    @property
    def _uses_fp8(self) -> bool:
        return self.gaudi_plan.device == "hpu" and self.gaudi_plan.mixed_precision == "fp8"

    @property
    def _generates(self) -> bool:
        """Whether evaluation calls `generate()`."""
        return False
