"""Train Hugging Face models on Intel Gaudi, on current Transformers.

Importing this package imports no torch: each name is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optimum_gaudi_ext.integrations.deepspeed import start_deepspeed
    from optimum_gaudi_ext.integrations.trial_reports import report_to_sweep
    from optimum_gaudi_ext.parallel.parameters import (
        parameter_groups,
        sync_initial_weights,
        trainable_parameters,
    )
    from optimum_gaudi_ext.planning.config import GaudiConfig
    from optimum_gaudi_ext.planning.messages import GaudiError, GaudiWarning
    from optimum_gaudi_ext.training.accelerator import GaudiAccelerator
    from optimum_gaudi_ext.training.arguments import (
        GaudiArgumentsMixin,
        GaudiSeq2SeqTrainingArguments,
        GaudiTrainingArguments,
    )
    from optimum_gaudi_ext.training.trainer import (
        GaudiSeq2SeqTrainer,
        GaudiTrainer,
        GaudiTrainerMixin,
    )
    from optimum_gaudi_ext.training.traits import TrainerTraits

__version__ = "0.2.0"

__all__ = [
    "GaudiAccelerator",
    "GaudiArgumentsMixin",
    "GaudiConfig",
    "GaudiError",
    "GaudiSeq2SeqTrainer",
    "GaudiSeq2SeqTrainingArguments",
    "GaudiTrainer",
    "GaudiTrainerMixin",
    "GaudiTrainingArguments",
    "GaudiWarning",
    "TrainerTraits",
    "parameter_groups",
    "report_to_sweep",
    "start_deepspeed",
    "sync_initial_weights",
    "trainable_parameters",
]

_MODULES = {
    "GaudiAccelerator": "training.accelerator",
    "GaudiArgumentsMixin": "training.arguments",
    "GaudiConfig": "planning.config",
    "GaudiError": "planning.messages",
    "GaudiSeq2SeqTrainer": "training.trainer",
    "GaudiSeq2SeqTrainingArguments": "training.arguments",
    "GaudiTrainer": "training.trainer",
    "GaudiTrainerMixin": "training.trainer",
    "GaudiTrainingArguments": "training.arguments",
    "GaudiWarning": "planning.messages",
    "TrainerTraits": "training.traits",
    "parameter_groups": "parallel.parameters",
    "report_to_sweep": "integrations.trial_reports",
    "start_deepspeed": "integrations.deepspeed",
    "sync_initial_weights": "parallel.parameters",
    "trainable_parameters": "parallel.parameters",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
