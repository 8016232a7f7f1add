"""What a trainer class declares about itself, so that nothing has to be guessed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from optimum_gaudi_ext.modeling.flops import Pass
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments


@dataclass(frozen=True)
class TrainerTraits:
    """Set as `gaudi_traits` on a trainer class. The defaults keep the stock behaviour."""

    # What `args` must be, and is by default.
    arguments_class: type[Any] = GaudiTrainingArguments
    # The attributes that hold other models, or lists or dicts of them, to prepare for the device.
    extra_models: tuple[str, ...] = ("ref_model", "teacher_model", "teacher_models")
    # Whether --predict_with_generate makes its evaluation call `generate()`.
    generates: bool = False
    # Whether its own `compute_loss` scales a sum for the ranks, as `Trainer.compute_loss` does.
    scales_loss_for_ranks: bool = False
    # Whether the class acts on --shape_buckets itself, as its collator gives no tokens to pad.
    applies_buckets: bool = False
    # Whether the class fills a short batch with rows itself, so that it is no new shape.
    fills_batches: bool = False
    # For the logs' mfu: the passes that a trainer's own loss makes over each micro-batch.
    passes: Callable[[Any], Sequence[Pass]] | None = None
    # Base classes whose overrides of the saving methods write nothing into a checkpoint.
    stock_saving: tuple[type, ...] = ()
    # Files of the output folder that a push to the Hub leaves out of the model.
    unpublished_files: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.extra_models, str):
            raise GaudiError(f"extra_models takes a tuple of names: ({self.extra_models!r},).")


def declaring_class(trainer: Any) -> Any:
    return next(one for one in type(trainer).__mro__ if "gaudi_traits" in vars(one))


def has_declared_loss(trainer: Any) -> bool:
    """Whether its `compute_loss` is that of the class that set its traits, and no subclass's."""
    return getattr(trainer.compute_loss, "__func__", None) is declaring_class(trainer).compute_loss
