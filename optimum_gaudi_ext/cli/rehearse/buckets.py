"""Whether `--shape_buckets` would help a job. It is tried, on a copy of the job's trainer."""

import copy
import warnings
from typing import Any

from optimum_gaudi_ext.cli.rehearse.places import frames, module_of


def trainer_in() -> Any:
    ours = (f for f in frames() if module_of(f) == "optimum_gaudi_ext.training.trainer")
    return next((f.f_locals["self"] for f in ours if f.f_code.co_name == "__run"), None)


def would_pad(trainer: Any) -> bool:
    from optimum_gaudi_ext.training.batches.collator import BucketCollator

    if trainer is None or trainer.args.shape_buckets:
        return False
    trainer = copy.copy(trainer)
    trainer.args = copy.copy(trainer.args)
    trainer.args.shape_buckets = 4
    with warnings.catch_warnings(record=True):
        try:
            collator = trainer.get_train_dataloader().collate_fn
        except Exception:  # Our refusal, or the job's own code.
            return False
    return isinstance(collator, BucketCollator) and bool(collator.axes)
