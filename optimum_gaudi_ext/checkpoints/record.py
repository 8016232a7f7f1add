"""`gaudi_resume_RANK.json`: what one rank adds to a checkpoint, so that a resume is exact.

The fields are the keys of checkpoint format 1, in one flat object. Those with a default are not
in the oldest checkpoints.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.checkpoints.manifest import record_file

# A generator's name -> its kind and its state, as `generators.py` reads them.
States = dict[str, tuple[str, Any]]

_SETUP_KEYS = {"world_size": "world size", "records": "number of rows"}
_LEFT_OUT_IF_UNSET = ("batch_rows", "step_rows", "one_reader", "own_step", "due")


@dataclass(frozen=True)
class Setup:
    """What must be the same for an exact resume. All but the first four are flags, as given."""

    world_size: int
    records: int | None  # In the training data. A stream doesn't say.
    device: str
    precision: str
    sync_ref_model: bool
    ignore_data_skip: bool
    dataloader_in_order: bool
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    context_parallel_size: int
    dataloader_drop_last: bool
    train_sampling_strategy: str
    seed: int
    data_seed: int | None
    max_grad_norm: float
    shape_buckets: int
    dataloader_num_workers: int
    learning_rate: float
    weight_decay: float
    adam_beta1: float
    adam_beta2: float

    @property
    def rows_of_a_rank(self) -> int:
        """In a step. The Trainer groups records by length with this size."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps


@dataclass(frozen=True)
class Feed:
    """How far the loader has come in one epoch."""

    batches: int
    starts_workers: bool
    first: States  # Where the epoch began, which fixes its order and the workers' seeds.
    newest: States | None  # Before the last fetch: Accelerate's loaders are one batch ahead.
    stream_drew: bool = False


@dataclass(frozen=True)
class Position:
    """Where a run is in its data."""

    epoch: int
    epoch_ended: bool  # Whether the callbacks have been told.
    feed: Feed
    feed_ended: bool
    generators: States
    workers_drew: bool
    first_step: int  # From which the run's mean loss is taken.
    step_shift: int = 0
    grouped_by: int | None = None


@dataclass(frozen=True)
class Logs:
    """With it, a resumed run logs what an unbroken one does."""

    unlogged_loss: float
    logged_loss: float
    logged_step: int
    last_step: tuple[float | None, float | None]  # Its gradient norm and learning rate.
    # What the step had left to do, if a callback saved before its log and evaluation.
    due: dict[str, bool] | None = None


@dataclass(frozen=True)
class ResumeRecord:
    setup: Setup
    kept_step: int | None = None  # Of the last checkpoint before a NaN.
    earlier_runs: dict[str, str] = field(default_factory=dict)
    batch_rows: int | None = None  # In one batch of all ranks together.
    step_rows: int | None = None  # Set if the run kept a global batch, whatever its flags make.
    one_reader: bool | None = None  # Whether all the records of a stream pass through one rank.
    own_step: bool | None = None  # Whether `training_step` was seen to leave the stock one out.
    # Unset if the save was not in an epoch that we followed. The step then gives the place.
    position: Position | None = None
    logs: Logs | None = None

    def write(self, checkpoint: Path, rank: int) -> None:
        flat = {**vars(self), "setup": {_key(name): v for name, v in vars(self.setup).items()}}
        del flat["position"], flat["logs"]
        if self.position and self.logs:
            flat |= {**vars(self.position), "feed": vars(self.position.feed), **vars(self.logs)}
        kept = {k: v for k, v in flat.items() if v is not None or k not in _LEFT_OUT_IF_UNSET}
        record_file(checkpoint, rank).write_text(json.dumps(kept))


def read(checkpoint: Path, rank: int, now: Setup) -> ResumeRecord | None:
    """What it doesn't say of its setup is taken to be as it is `now`."""
    file = record_file(checkpoint, rank)
    if not file.exists():
        return None
    flat = json.loads(file.read_bytes())
    stored = flat["setup"]
    setup = replace(now, **{name: stored[_key(name)] for name in vars(now) if _key(name) in stored})
    parts: dict[str, Any] = {"setup": setup}
    if "feed" in flat:
        parts["position"] = _made(Position, {**flat, "feed": _made(Feed, flat["feed"])})
        parts["logs"] = _made(Logs, flat)
    record: ResumeRecord = _made(ResumeRecord, flat | parts)
    return record


def world_size(checkpoint: Path) -> int | None:
    """None unless this disk has a rank's record, whole."""
    with suppress(OSError, ValueError, LookupError, StopIteration):
        file = next(checkpoint.glob("gaudi_resume_*.json"))
        return int(json.loads(file.read_bytes())["setup"][_key("world_size")])
    return None


def _key(name: str) -> str:
    return _SETUP_KEYS.get(name, name)


def _made(kind: Any, flat: Mapping[str, Any]) -> Any:
    return kind(**{one.name: flat[one.name] for one in fields(kind) if one.name in flat})
