"""From `resume_from_checkpoint` to a place in this run's data.

`choose` picks the checkpoint. On other ranks, `keep_global_batch` sizes the batches by its
`ResumeRecord`. Once the loader is there, `plan_steps` has `place.py` find the place. `progress.py`
then brings the loader there.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import IterableDataset
from transformers.trainer_callback import TrainerState
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import SaveStrategy, has_length

from optimum_gaudi_ext.checkpoints import manifest, place, record, settings, shards, stock_layout
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Folder, require_whole
from optimum_gaudi_ext.checkpoints.generators import sampler_of
from optimum_gaudi_ext.checkpoints.place import Batching, Place
from optimum_gaudi_ext.checkpoints.record import ResumeRecord, Setup
from optimum_gaudi_ext.parallel.global_batch import GlobalBatch
from optimum_gaudi_ext.planning.messages import report

_KEPT = (
    "The run keeps its global batch of {0.step_rows:,} rows: on {1} rank(s), it goes on with "
    "--per_device_train_batch_size {2} --gradient_accumulation_steps {0.accumulation}."
)
_UNEVEN = " The ranks get unequal shares, so a number that divides the rows would waste less."
_NOT_KEPT = (
    "--keep_global_batch can't keep the {:,} rows of a step, as {}. Set "
    "--per_device_train_batch_size and --gradient_accumulation_steps to make them up."
)


class Resume:
    """For one call of `train()`. Unless a checkpoint is chosen, the run starts from zero."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self.checkpoint: Path | None = None
        self.start: Start | None = None  # If it goes on with the run that started last.
        self.kept: GlobalBatch | None = None  # The checkpoint's, where it overrules the flags.
        self._given: dict[str, Any] = {}  # Those flags.
        self.batching: Batching | None = None
        self.record: ResumeRecord | None = None  # The checkpoint's, fitted to this run.
        self.place: Place | None = None  # Where to go on, unless the Trainer knows it.

    def choose(self, folder: Folder, asked: Any) -> frozenset[int]:
        """Returns the steps of the damaged checkpoints that it passed over."""
        self._group, inspect = folder.group, stock_layout.inspect_trainers
        passed_over: frozenset[int] = frozenset()
        if asked is True or _is_left_by_a_kill(folder, Path(asked)):
            choice = folder.newest_intact(inspect)
            self.checkpoint, passed_over = choice.checkpoint, choice.passed_over
            notices, self.start = choice.notices, choice.start
        else:  # It may lie on another disk than the output folder.
            self.checkpoint = Path(asked)
            checks = self._args.local_process_index == 0 or folder.owns_disk
            notices = require_whole(self.checkpoint, inspect, folder.group, checks)
        report(notices, self._args.gaudi_strict)
        with folder.group.together():
            if self.checkpoint and not manifest.is_ours(self.checkpoint):
                stock_layout.require_safe_pickles(self.checkpoint)
            if self.checkpoint:
                shards.require_loadable(self.checkpoint, self._args)
        return passed_over

    def keep_global_batch(
        self, now: Setup, batch_rows: int, is_stock: bool, cuts_steps: Callable[[], bool]
    ) -> dict[str, int]:
        """The flags that make the checkpoint's global batch, if only the ranks have changed.

        `is_stock` tells whether the Trainer's own code makes the batches, and `cuts_steps` whether
        a step can end in a short one.
        """
        args, most = self._args, now.per_device_train_batch_size
        if not (self.checkpoint and args.keep_global_batch):
            return {}
        saved, ranks = self._read(self.checkpoint, now)[0], batch_rows // most
        size = place.global_batch_of(saved, now, batch_rows)
        given = {name: getattr(now, name) for name in settings.OF_A_STEP}
        is_other = saved.step_rows or saved.setup.world_size != now.world_size
        if not is_other or any(getattr(saved.setup, name) != given[name] for name in given):
            return {}
        kept, cause = GlobalBatch.shared(size.step_rows, ranks, most), None
        if kept.step_rows == batch_rows * now.gradient_accumulation_steps:
            return {}
        if not is_stock or args.auto_find_batch_size:
            cause = "this trainer sizes its batches itself"
        elif not (kept.is_even or (saved.position and not saved.own_step and cuts_steps())):
            cause = f"{ranks} ranks don't divide them, and this run can't share them out unequally"
        if cause:
            report([_NOT_KEPT.format(kept.step_rows, cause)], args.gaudi_strict)
            return {}
        self.kept, self._given, rows = kept, given, kept.batch_rows // ranks
        report([_KEPT.format(kept, now.world_size, rows) + _UNEVEN * (not kept.is_even)])
        return {
            "per_device_train_batch_size": rows,
            "gradient_accumulation_steps": kept.accumulation,
        }

    def completed(self, made: ResumeRecord) -> ResumeRecord:
        """With what a later resume needs to know of this run's batches."""
        if not (batching := self.batching):
            return made
        return replace(
            made,
            setup=replace(made.setup, **self._given),
            batch_rows=batching.size.batch_rows,
            step_rows=self.kept.step_rows if self.kept else None,
            one_reader=batching.one_reader,
        )

    def plan_steps(self, values: Any, loader: Any, batch_rows: int, now: Setup) -> Any:
        """With other batches than before, the records left make another number of steps."""
        args, is_stream = self._args, isinstance(getattr(loader, "dataset", None), IterableDataset)
        size = self.kept or GlobalBatch(batch_rows * now.gradient_accumulation_steps, batch_rows)
        ran, now = now, replace(now, **self._given)
        self.batching = batching = Batching(
            now,
            size,
            len(loader) if has_length(loader) else None,
            None if is_stream else sampler_of(loader),
            args.world_size == 1 or isinstance(loader, DataLoaderDispatcher),
        )
        if not self.checkpoint:
            return values
        if self.kept and isinstance(batching.sampler, LengthGroupedSampler):
            batching.sampler.batch_size = now.rows_of_a_rank  # Its order depends on that.
        saved, state = self._read(self.checkpoint, now)
        before = place.global_batch_of(saved, ran, batch_rows)
        with self._group.together():
            self.place = place.find(self.checkpoint, saved, before, state, batching)
        self.record = _fitted(saved, self.place, now)
        is_kept = args.keep_global_batch and before.step_rows == size.step_rows
        compared = replace(saved.setup, world_size=now.world_size) if is_kept else saved.setup
        report(settings.compare(self.checkpoint, compared, now), args.gaudi_strict)
        if not (self.place and (shift := self.place.step_shift)):
            return values
        epochs, epoch_steps, examples, samples, step_rows, epoch_batches, steps = values
        if not batching.batches:
            epoch_steps -= shift
            epoch_batches = epoch_steps * args.gradient_accumulation_steps
        elif args.max_steps > 0:
            epochs = math.ceil((steps - shift) / epoch_steps)
        else:
            steps += shift
        return epochs, epoch_steps, examples, samples, step_rows, epoch_batches, steps

    def _read(self, checkpoint: Path, now: Setup) -> tuple[ResumeRecord, TrainerState]:
        """This rank's record. On other ranks than before, each gets the first rank's."""
        rank = self._args.process_index
        shared: Any = None
        with self._group.together():
            own = record.read(checkpoint, rank, now)
            if rank == 0:
                state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
                state.log_history = []
                first = own or ResumeRecord(settings.guess(checkpoint, state.train_batch_size, now))
                is_same = _same_ranks(first.setup, now)
                shared = first if is_same else _for_other_ranks(first, checkpoint), state
        first, state = self._group.gather(shared)[0]
        return own if own and _same_ranks(first.setup, now) else first, state

    def save_interval(self, state: Any) -> int | None:
        """The flags call for a save at no step but its multiples, and the last."""
        strategy, batching = self._args.save_strategy, self.batching
        if strategy == SaveStrategy.NO:
            return None
        if strategy == SaveStrategy.STEPS:
            return int(state.save_steps or state.max_steps)
        is_regular = strategy == SaveStrategy.EPOCH and not (self.place and self.place.step_shift)
        return (
            batching.steps(batching.batches) if is_regular and batching and batching.batches else 1
        )

    def parameter_groups(self) -> int | None:
        """How many the checkpoint's optimizer had."""
        if not (self.checkpoint and (file := self.checkpoint / "scheduler.pt").exists()):
            return None
        return len(stock_layout.load_safely(file).get("base_lrs", ())) or None


def _is_left_by_a_kill(folder: Folder, named: Path) -> bool:
    """`get_last_checkpoint` returns such a folder if the job's own code made it, or wrote on."""
    is_last = folder.numbers()[-1:] == [folder.number_of(named)]
    return folder.group.gather(is_last and stock_layout.is_left_by_a_kill(named))[0]


def _same_ranks(saved: Setup, now: Setup) -> bool:
    same_groups = saved.context_parallel_size == now.context_parallel_size
    return same_groups and saved.world_size == now.world_size


def _for_other_ranks(first: ResumeRecord, checkpoint: Path) -> ResumeRecord:
    """The next log is the mean of the ranks' sums."""
    if not first.logs:
        return first
    each = (record.read(checkpoint, rank, first.setup) for rank in range(first.setup.world_size))
    sums = [one.logs.unlogged_loss for one in each if one and one.logs]
    return replace(first, logs=replace(first.logs, unlogged_loss=sum(sums) / len(sums)))


def _fitted(saved: ResumeRecord, found: Place | None, now: Setup) -> ResumeRecord:
    """With other batches, the feed counts those, and its newest fetch was another."""
    if not (found and found.batches and (at := saved.position)):
        return saved
    if found.batches == at.feed.batches and not settings.batch_changes(saved.setup, now):
        return saved
    feed = replace(at.feed, batches=found.batches, newest=None)
    return replace(saved, position=replace(at, feed=feed))
