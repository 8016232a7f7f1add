"""Whether a job has code of its own that could write into a checkpoint."""

import sys
from collections.abc import Iterable
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import (
    DefaultFlowCallback,
    EarlyStoppingCallback,
    ProgressCallback,
    TrainerCallback,
)

from optimum_gaudi_ext.training.checkpoints.progress import Progress
from optimum_gaudi_ext.training.throughput import Throughput
from optimum_gaudi_ext.training.tokens import TokenCount

_WRITE_NOTHING = (
    *(DefaultFlowCallback, EarlyStoppingCallback, ProgressCallback),
    *(Progress, Throughput, TokenCount),
)
_WITHIN_A_SAVE = {
    *("save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")
}
# These only add a model card to the output folder. TRL is optional, so they are not imported.
_TRL = {"trl.trainer.sft_trainer": "SFTTrainer", "trl.trainer.dpo_trainer": "DPOTrainer"}


def listens(callbacks: Iterable[Any], event: str) -> bool:
    silent = getattr(TrainerCallback, event)
    return any(
        getattr(getattr(callback, event, None), "__func__", None) is not silent
        for callback in callbacks
        if type(callback) not in _WRITE_NOTHING
    )


def overrides(trainer: Any) -> tuple[set[str], set[str]]:
    """The names that the job's own classes define: those before our mixin, and those after it."""
    from optimum_gaudi_ext.training.trainer import GaudiTrainerMixin  # It imports this file.

    known = {*GaudiTrainerMixin.__mro__, Trainer}
    known |= {getattr(sys.modules[at], name) for at, name in _TRL.items() if at in sys.modules}
    classes = type(trainer).__mro__
    middle = classes.index(GaudiTrainerMixin)
    outer, inner = (
        {name for one in part if one not in known for name in vars(one)}
        for part in (classes[:middle], classes[middle:])
    )
    return outer | vars(trainer).keys(), inner


def runs_within_a_save(outer: set[str], inner: set[str]) -> bool:
    return bool(_WITHIN_A_SAVE & (outer | inner)) or "_save_checkpoint" in inner
