"""What the parts of the trainer mixin share."""

from typing import TYPE_CHECKING, Any

from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import Speed
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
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
    _fitted_buckets: dict[tuple[int, bool], tuple[Any, Any]]

    @property
    def _generates(self) -> bool:
        """Whether evaluation calls `generate()`."""
        return False
