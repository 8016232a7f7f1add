"""The trainer's checkpoints: each counts only once it is whole, with what the job adds to it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import HPSearchBackend

from optimum_gaudi_ext.parallel.hosts import Hosts
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints import earlier_runs, foreign, manifest, own_code
from optimum_gaudi_ext.training.checkpoints.folder import Fault, Folder, find_fault
from optimum_gaudi_ext.training.model_saving import ModelSavingMixin

_EARLIER_RUN = (
    "{} is from an earlier run, and get_last_checkpoint would take it over this run's. It is kept "
    "unless this run saves at the same step. Move it away, or name another output folder."
)
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "gaudi_resume_", "train")


class SavingMixin(ModelSavingMixin):
    _used_folder: Folder | None = None  # That of the newest checkpoint, even after `train()`.
    _saved_step: int | None = None  # Of the newest checkpoint that this run wrote or came from.
    _kept_step: int | None = None  # Of the last one before a NaN.
    _damaged_steps: frozenset[int] = frozenset()
    _earlier_runs: dict[str, str] | None = None  # Their checkpoints, which we never rotate away.
    _save_end: contextlib.ExitStack | None = None  # What ends a save, after its callbacks.
    _saving_step: int | None = None
    _saves_in_place = _overrides_saving = _watches_writes = False

    @contextlib.contextmanager
    def _claimed_folder(self, trial: Any) -> Iterator[Folder]:
        if self._folder:
            yield self._folder
            return
        if trial is not None and self.hp_name and self.hp_search_backend == HPSearchBackend.OPTUNA:
            self.hp_space(trial)  # The folder may be named after its values.
        folder = Folder(Path(self._get_output_dir(trial)), Hosts(self.args.ddp_timeout_delta))
        outer, inner = own_code.overrides(self)
        self._saves_in_place = folder.hosts.any(own_code.runs_within_a_save(outer, inner))
        self._overrides_saving = self._saves_in_place or "_save_checkpoint" in outer
        outermost = self._save_checkpoint

        def save(model: Any, trial: Any, *positional: Any, **keywords: Any) -> None:
            with self._open_save(trial):  # Before a subclass's part of it.
                outermost(model, trial, *positional, **keywords)

        with (
            folder.claimed(self._planner.report),
            swapped(self, "_folder", folder),
            swapped(self, "_save_checkpoint", save),
        ):
            yield folder

    def _resume_record(self) -> dict[str, Any]:
        """What this rank adds to a checkpoint."""
        return {"kept_step": self._kept_step, earlier_runs.KEY: self._earlier_runs or {}}

    @contextlib.contextmanager
    def _one_save(self) -> Iterator[contextlib.ExitStack]:
        """A save that starts in here ends with the outermost such block, so after `on_save`."""
        if self._save_end is not None:
            yield self._save_end
            return
        with contextlib.ExitStack() as stack, swapped(self, "_save_end", stack):
            yield stack

    @contextlib.contextmanager
    def _open_save(self, trial: Any) -> Iterator[Folder]:
        with self._one_save() as stack:
            folder = stack.enter_context(self._claimed_folder(trial))
            if self._saving_step != self.state.global_step:
                stack.enter_context(self._save_of(folder, self.state.global_step))
            yield folder

    @contextlib.contextmanager
    def _save_of(self, folder: Folder, step: int) -> Iterator[None]:
        notices = self._note_earlier_runs(folder, step)
        target = folder.checkpoint(step)
        with (
            swapped(self, "_saving_step", step),
            self._own_writes("on_save", self._overrides_saving, target),
        ):
            yield
        # A subclass may skip a save, and a callback may move it away.
        if self._saved_step == step and not folder.hosts.any(not target.is_dir()):
            self._rotate(folder, step)
            if self.args.push_to_hub:
                self._push_from_checkpoint(str(target))
        self._planner.report_anew(notices)

    @contextlib.contextmanager
    def _own_writes(
        self, event: str, overridden: bool = False, new: Path | None = None
    ) -> Iterator[None]:
        """What the job writes into checkpoints in here is no damage. Every rank must enter."""
        folder = self._folder or self._used_folder
        with contextlib.ExitStack() as stack:
            if folder and (new or not (self._watches_writes or self._saved_step is None)):
                stack.enter_context(swapped(self, "_watches_writes", True))
                listens = own_code.listens(self.callback_handler.callbacks, event)
                if folder.hosts.any(listens or overridden) and self._holds(folder, stack):
                    needed: set[Any] = {self._saved_step, *self._best_steps(folder)} - {None}
                    stack.enter_context(folder.edited(needed, new))
            yield

    def _holds(self, folder: Folder, stack: contextlib.ExitStack) -> bool:
        """After `train()`, the folder may be gone, or another job's."""
        if self._folder:
            return True
        with contextlib.suppress(GaudiError, OSError):
            stack.enter_context(folder.claimed(lambda _: None))
            return True
        return False

    def _evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        """Every rank comes here, whatever a subclass makes of `evaluate`."""
        with self._own_writes("on_evaluate", "evaluate" in set.union(*own_code.overrides(self))):
            return super()._evaluate(*positional, **keywords)

    def evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        with self._own_writes("on_evaluate"):
            return super().evaluate(*positional, **keywords)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        state = self.state
        with self._open_save(trial) as folder:
            target = folder.checkpoint(state.global_step)
            best = state.best_global_step and folder.checkpoint(state.best_global_step)
            if best and (best == target or best.exists()):
                state.best_model_checkpoint = str(best)
            # A subclass may work the path out by itself, so for one it must be the real one.
            write = folder.in_place if self._saves_in_place else folder.staged
            with write(target, foreign.files_of_an_earlier_save) as place:
                # The parent would name the staged folder as the best checkpoint.
                with (
                    swapped(self, "_writing", place),
                    swapped(state, "best_model_checkpoint", state.best_model_checkpoint),
                    self._rotation_held_back(),
                ):
                    self._write_error = None
                    super()._save_checkpoint(model, trial)
                if self._write_error:
                    raise self._write_error
                if self.args.should_save and best == target:
                    state.save_to_json(str(place / "trainer_state.json"))
                record = json.dumps(self._resume_record())
                manifest.record_file(place, self.args.process_index).write_text(record)
            self._saved_step, self._used_folder = state.global_step, folder
            self._damaged_steps -= {state.global_step}

    @contextlib.contextmanager
    def _rotation_held_back(self) -> Iterator[None]:
        """The parent rotates before a save is whole. It stores the arguments with the model."""
        outermost = self.save_model

        def save_model(*positional: Any, **keywords: Any) -> None:
            outermost(*positional, **keywords)
            self.args.save_total_limit = None

        with (
            swapped(self.args, "save_total_limit", self.args.save_total_limit),
            swapped(self, "save_model", save_model),
        ):
            yield

    def _note_earlier_runs(self, folder: Folder, first_save: float) -> list[str]:
        """Returns what to tell the user of them."""
        noted = self._earlier_runs or {}
        later = [n for n in folder.numbers() if n > first_save and n not in self._damaged_steps]
        new = [path for path in map(folder.checkpoint, later) if path.name not in noted]
        self._earlier_runs = {**noted, **earlier_runs.note(new)}
        said = [_EARLIER_RUN.format(new[-1])] if new and self._saved_step is None else []
        return next(filter(None, folder.hosts.gather(said)), []) if self.is_in_train else []

    def _best_steps(self, folder: Folder) -> set[Any]:
        """A callback may name the best checkpoint by its path alone."""
        named = folder.number_of(Path(self.state.best_model_checkpoint or ""))
        return {self.state.best_global_step, named} - {None}

    def _rotate(self, folder: Folder, newest: int) -> None:
        kept = {newest, self._kept_step or newest, *self._best_steps(folder)}
        others = earlier_runs.still_there(folder.path, self._earlier_runs or {})
        folder.rotate(self.args.save_total_limit, kept, self._damaged_steps, others)

    def _get_output_dir(self, trial: Any) -> str:
        if self._writing and not self._saves_in_place:
            return str(self._writing.parent)
        return super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._writing:
            super()._push_from_checkpoint(checkpoint_folder)

    def _fault_of_the_best(self, skipped: tuple[str, ...] = ()) -> Fault | None:
        folder, best = self._folder, self.state.best_model_checkpoint
        if not (folder and best):
            return None
        checks = folder.is_keeper
        fault = find_fault(Path(best), foreign.inspect_trainers, folder.hosts, checks, skipped)
        return None if fault and fault.usable else fault

    def _why_the_best_cannot_load(self) -> str | None:
        fault = self.args.load_best_model_at_end and self._fault_of_the_best(_NOT_WEIGHTS)
        return f"The best model can't be loaded at the end: {fault.cause}." if fault else None

    def _finalize_training(self, *positional: Any, **keywords: Any) -> Any:
        """The parent loads the best checkpoint unchecked, and deletes the others in place."""
        if cause := self._why_the_best_cannot_load():
            raise GaudiError(
                f"{cause} Restore it, or resume without --load_best_model_at_end. "
                + manifest.IF_ON_PURPOSE
            )
        folder, best, limit = (
            self._folder,
            self.state.best_model_checkpoint,
            self.args.save_total_limit,
        )
        number = folder.number_of(Path(best)) if folder and best else None
        if folder and number is not None and limit == 1 and not self._fault_of_the_best():
            self._rotate(folder, number)
        with (
            swapped(self.args, "save_total_limit", None if limit == 1 and best else limit),
            self._own_writes("on_train_end"),
        ):
            return super()._finalize_training(*positional, **keywords)  # type: ignore[no-untyped-call]
