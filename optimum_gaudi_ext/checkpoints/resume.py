"""Picks the checkpoint to go on from, and finds its place in this run's data."""

import json
import math
from pathlib import Path
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import IterableDataset
from transformers.trainer_utils import SaveStrategy, has_length

from optimum_gaudi_ext.checkpoints import manifest, place, settings, stock_layout
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Folder, require_whole
from optimum_gaudi_ext.checkpoints.generators import sampler_of
from optimum_gaudi_ext.checkpoints.place import Batching, DataPosition
from optimum_gaudi_ext.planning.messages import report


class Resume:
    """For one call of `train()`. Unless it is opened, the run starts from zero."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self.checkpoint: Path | None = None
        self.record: dict[str, Any] | None = None  # What we added to it, if that fits this run.
        self.place: DataPosition | None = None  # Where to go on, unless the Trainer knows it.
        self.kept_step: int | None = None
        self.start: Start | None = None  # If it goes on with the run that started last.
        self._batching: Batching | None = None

    def open(self, folder: Folder, asked: Any) -> frozenset[int]:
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
        if self.checkpoint:
            self._read_records(folder, self.checkpoint)
        return passed_over

    def _read_records(self, folder: Folder, checkpoint: Path) -> None:
        first_rank: Any = None
        with folder.group.together():
            if not manifest.is_ours(checkpoint):
                stock_layout.require_safe_pickles(checkpoint)
            file = manifest.record_file(checkpoint, self._args.process_index)
            self.record = json.loads(file.read_bytes()) if file.exists() else None
            if self._args.process_index == 0:
                state = json.loads((checkpoint / "trainer_state.json").read_bytes())
                state.pop("log_history", None)
                record = self.record or {}
                first_rank = record, record.get("setup") or settings.guess(checkpoint, state), state
        self._first_record, self._settings, self._state = folder.group.gather(first_rank)[0]
        self.kept_step = self._first_record.get("kept_step")

    def plan_steps(self, values: Any, loader: Any, batch_rows: int, now: dict[str, Any]) -> Any:
        """With other batches than before, the rows that are left make another number of steps."""
        args, is_stream = self._args, isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._batching = batching = Batching(
            now,
            batch_rows,
            len(loader) if has_length(loader) else None,
            None if is_stream else sampler_of(loader),
            args.world_size == 1 or isinstance(loader, DataLoaderDispatcher),
        )
        if not self.checkpoint:
            return values
        with self._group.together():
            self.place = self._find_place(self.checkpoint, batching)
        report(settings.compare(self.checkpoint, self._settings, now), args.gaudi_strict)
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

    def _find_place(self, checkpoint: Path, now: Batching) -> DataPosition | None:
        """It also fits the record to that place."""
        saved, layout = self._settings, ("world size", "context_parallel_size")
        same_ranks = all(saved.get(name) == now.settings[name] for name in layout)
        record = self.record if same_ranks and self.record else self._first_record
        if "feed" not in record:
            self.record = None
            return place.of_state(checkpoint, saved, self._state, now)
        found = place.of_record(checkpoint, record, self._state, now)
        moved = found.batches != record["feed"]["batches"]
        if found.batches and (moved or settings.batches_differ(saved, now.settings)):
            position = {**record["feed"], "batches": found.batches, "newest": None}
            record = {**record, "feed": position}
        if not same_ranks:
            record = {**record, "unlogged_loss": _mean_unlogged_loss(checkpoint, record)}
        self.record = record
        return found

    def save_interval(self, state: Any) -> int | None:
        """The flags call for a save at no step but its multiples, and the last."""
        strategy, batching = self._args.save_strategy, self._batching
        if strategy == SaveStrategy.NO:
            return None
        if strategy == SaveStrategy.STEPS:
            return int(state.save_steps or state.max_steps)
        is_regular = strategy == SaveStrategy.EPOCH and not (self.place and self.place.step_shift)
        return (
            batching.steps(batching.batches) if is_regular and batching and batching.batches else 1
        )

    def state_dict(self) -> dict[str, Any]:
        now = self._batching
        return {"batch_rows": now.batch_rows, "one_reader": now.one_reader} if now else {}

    def parameter_groups(self) -> int | None:
        """How many the checkpoint's optimizer had."""
        if not (self.checkpoint and (file := self.checkpoint / "scheduler.pt").exists()):
            return None
        return len(stock_layout.load_safely(file).get("base_lrs", ())) or None


def _is_left_by_a_kill(folder: Folder, named: Path) -> bool:
    """`get_last_checkpoint` returns such a folder if the job's own code made it, or wrote on."""
    is_last = folder.numbers()[-1:] == [folder.number_of(named)]
    return folder.group.gather(is_last and stock_layout.is_left_by_a_kill(named))[0]


def _mean_unlogged_loss(checkpoint: Path, first_record: dict[str, Any]) -> float:
    files = checkpoint.glob(manifest.record_file(checkpoint, "*").name)
    records = [json.loads(file.read_bytes()) for file in files] or [first_record]
    return float(sum(record["unlogged_loss"] for record in records) / len(records))
