"""The trainer's part in hyperparameter searches."""

from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class SearchMixin(GaudiTrainerBase):
    """Outermost of the trainer's parts."""
