"""The trainer's saves: each counts only once it is whole."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import HPSearchBackend

from optimum_gaudi_ext.parallel.hosts import Hosts
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints import disk, foreign, manifest
from optimum_gaudi_ext.training.checkpoints.folder import Fault, Folder, find_fault
from optimum_gaudi_ext.training.checkpoints.model_files import staged_model
from optimum_gaudi_ext.training.models import stock_model
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase

_OLDER_RUN = (
    "{} is from an earlier run, and resume_from_checkpoint=True would take it over this run's. "
    "Move it away, or name the checkpoint when you resume."
)
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "gaudi_resume_", "train")


class SavingMixin(GaudiTrainerBase):
    _folder: Folder | None = None  # While this trainer holds its lock.
    _staging: Path | None = None  # While a checkpoint is written.
    _write_error: BaseException | None = None
    _saved_step: int | None = None  # Of the newest checkpoint that this run wrote or came from.
    _kept_step: int | None = None  # Of the last one before a NaN.
    _damaged_steps: frozenset[int] = frozenset()

    @contextlib.contextmanager
    def _claimed_folder(self, trial: Any) -> Iterator[Folder]:
        if self._folder:
            yield self._folder
            return
        if trial is not None and self.hp_name and self.hp_search_backend == HPSearchBackend.OPTUNA:
            self.hp_space(trial)  # The folder may be named after its values.
        folder = Folder(Path(self._get_output_dir(trial)), Hosts(self.args.ddp_timeout_delta))
        with folder.claimed(), swapped(self, "_folder", folder):
            yield folder

    def _resume_record(self) -> dict[str, Any]:
        """What this rank adds to a checkpoint."""
        return {"kept_step": self._kept_step}

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        state = self.state
        with self._claimed_folder(trial) as folder:
            target = folder.checkpoint(state.global_step)
            best = state.best_global_step and folder.checkpoint(state.best_global_step)
            if best and (best == target or best.exists()):
                state.best_model_checkpoint = str(best)
            with folder.staged(target, foreign.files_of_an_earlier_save) as staged:
                # The parent would name the staged folder as the best checkpoint.
                with (
                    swapped(self, "_staging", staged.parent),
                    swapped(state, "best_model_checkpoint", state.best_model_checkpoint),
                ):
                    self._write_error = None
                    super()._save_checkpoint(model, trial)
                if self._write_error:
                    raise self._write_error
                if self.args.should_save and best == target:
                    state.save_to_json(str(staged / "trainer_state.json"))
                record = json.dumps(self._resume_record())
                manifest.record_file(staged, self.args.process_index).write_text(record)
            starts_anew = self._saved_step is None and self.is_in_train
            self._saved_step = state.global_step
            self._damaged_steps -= {state.global_step}
            self._rotate(folder, state.global_step)
            highest = max(set(folder.numbers()) - self._damaged_steps, default=0)
            if starts_anew and highest > state.global_step:
                report([_OLDER_RUN.format(folder.checkpoint(highest))])
            if self.args.push_to_hub:
                self._push_from_checkpoint(str(target))

    def _rotate(self, folder: Folder, newest: int) -> None:
        kept = {step for step in (newest, self.state.best_global_step, self._kept_step) if step}
        later = {number for number in folder.numbers() if number > newest}  # An abandoned run's.
        folder.rotate(self.args.save_total_limit, kept | {newest}, later | self._damaged_steps)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging) if self._staging else super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staging:
            super()._push_from_checkpoint(checkpoint_folder)

    def _fault_of_the_best(self, skipped: tuple[str, ...] = ()) -> Fault | None:
        folder, best = self._folder, self.state.best_model_checkpoint
        if not (folder and best):
            return None
        checks = folder.is_keeper
        return find_fault(Path(best), foreign.inspect_trainers, folder.hosts, checks, skipped)

    def _why_the_best_cannot_load(self) -> str | None:
        fault = self.args.load_best_model_at_end and self._fault_of_the_best(_NOT_WEIGHTS)
        return f"The best model can't be loaded at the end: {fault.cause}." if fault else None

    def _finalize_training(self, *positional: Any, **keywords: Any) -> Any:
        """The parent loads the best checkpoint unchecked, and deletes the others in place."""
        if cause := self._why_the_best_cannot_load():
            raise GaudiError(f"{cause} Restore it, or resume without --load_best_model_at_end.")
        folder, best, limit = (
            self._folder,
            self.state.best_model_checkpoint,
            self.args.save_total_limit,
        )
        if folder and best and limit == 1 and not self._fault_of_the_best():
            self._rotate(folder, int(best.rpartition("-")[2]))
        with swapped(self.args, "save_total_limit", None if limit == 1 and best else limit):
            return super()._finalize_training(*positional, **keywords)  # type: ignore[no-untyped-call]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        target = Path(str(output_dir or self.args.output_dir))
        if self._staging:
            try:
                with disk.write_errors_explained(target):
                    self._write_model(target)
            except disk.WriteError as error:  # Raised later: the other ranks may wait at a barrier.
                self._write_error = error.__cause__
            return
        with contextlib.ExitStack() as stack:
            if self.args.should_save and not self._saves_zero_shards:
                stack.enter_context(self._locked_unless_held(target))
                target = stack.enter_context(staged_model(target, self.args.process_index))
            self._write_model(target)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _write_model(self, folder: Path) -> None:
        if self.args.should_save and not self._planner.config_left_on_hub:
            self.gaudi_config.save_pretrained(str(folder))
        # Transformers 5.27 writes weights on rank 0 alone, even with --save_on_each_node.
        own_disk = self.args.process_index and (not self._folder or self._folder.is_keeper)
        model = self.model and stock_model(self.model)
        with contextlib.ExitStack() as stack:
            if own_disk and self.args.should_save and model:
                stack.enter_context(swapped(model, "should_save_on_this_rank", bool))
            super().save_model(str(folder), _internal_call=True)

    def _locked_unless_held(self, target: Path) -> contextlib.AbstractContextManager[None]:
        with disk.write_errors_explained(target):
            target.mkdir(parents=True, exist_ok=True)
        held = self._folder and target.samefile(self._folder.path)
        return contextlib.nullcontext() if held or self.args.process_index else disk.locked(target)

    @property
    def _saves_zero_shards(self) -> bool:
        """Then every rank writes DeepSpeed's own files, and there is no model to replace."""
        engine = self.deepspeed if self.is_deepspeed_enabled else None
        return bool(
            engine
            and engine.zero_optimization_stage() == 3
            and not engine.zero_gather_16bit_weights_on_model_save()
        )
