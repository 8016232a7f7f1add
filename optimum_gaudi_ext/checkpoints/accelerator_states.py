"""`save_state` and `load_state`, with the guarantees of the trainer's checkpoints."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import load

from optimum_gaudi_ext.checkpoints import disk, earlier_runs, manifest, stock_layout
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Folder, require_whole
from optimum_gaudi_ext.checkpoints.generators import to_plain, to_tensor
from optimum_gaudi_ext.checkpoints.loading import make_fsdp1_state, stateless_optimizers_loadable
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.parallel.roll_call import roll_call
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime import launcher
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.runtime.saving import portable_pickles

if TYPE_CHECKING:
    from accelerate import Accelerator as _Stock
else:
    _Stock = object

_PREFIX = "checkpoint_"
_ARRIVAL = timedelta(minutes=10)
_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


class SafeStates(_Stock):  # type: ignore[misc]
    step: int
    _cpu_group: CpuGroup
    _checks_pickles = True
    _passed_over: frozenset[int] = frozenset()
    _loaded_state: Path | None = None
    _start: Start | None = None  # Until its first save, a loop may be one that only evaluates.
    _backward_passes = 0  # They tell one save from another to the same folder.

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        self._backward_passes += 1
        super().backward(loss, **keywords)

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, *positional: Any, **keywords: Any
    ) -> Path:
        project = self.project_configuration
        if not project.automatic_checkpoint_naming:
            if output_dir is None:
                raise GaudiError("save_state needs a folder, or automatic_checkpoint_naming.")
            target = Path(output_dir)
            target = target.resolve() if target.name in ("", "..") else target
            with self._callers("save_state", target) as group:
                if group.size < self.num_processes and self._joins(target):
                    return self._add_own_files(target, positional, keywords)
                # A folder that is there may be a mount of its own, in a read-only parent.
                place = target if group.any(target.is_dir()) else target.parent
                return self._save_whole(Folder(place, group), target, positional, keywords)

        self._require_every_process("save_state")
        folder, number = self._numbered_states(), self.save_iteration
        target = folder.checkpoint(number)
        with folder.claimed(report):
            if self._cpu_group.any(target.exists()) and number not in self._passed_over:
                raise GaudiError(
                    f"{target} exists already. Go on from the newest state with load_state(), or "
                    "set project_configuration.iteration past it."
                )
            self._start = start = self._start or folder.new_start(self._loaded_state)
            folder.note_start(start)
            with swapped(project, "automatic_checkpoint_naming", False):
                self._save_whole(folder, target, positional, keywords)
            self._passed_over -= {number}
            # Earlier runs' go first, as they would block this run's numbers.
            earlier = {n for n in folder.numbers() if folder.checkpoint(n).name in start.earlier}
            folder.rotate(project.total_limit, {number}, self._passed_over | earlier)
            self._start = folder.note_save(start)
        return target

    def _save_whole(self, folder: Folder, target: Path, positional: Any, keywords: Any) -> Path:
        # Other files in the folder, such as a tokenizer's, are not ours to remove.
        with folder.staged(target, _of_an_earlier_save, adopts=False) as staged:
            if self._save_model_state_pre_hook:  # A hook may name the folder by itself.
                target.mkdir(exist_ok=True)
            self._write(staged, positional, keywords)
        return target

    def _write(self, place: Path, positional: Any, keywords: Any) -> None:
        super().save_state(str(place), *positional, **keywords)
        record: dict[str, Any] = {
            "world size": self.num_processes,
            "hpu": to_plain(self._hpu_generator()),
        }
        if self._start:
            record[earlier_runs.KEY] = self._start.earlier
        manifest.record_file(place, self.process_index).write_text(json.dumps(record))

    def _joins(self, target: Path) -> bool:
        """Whether a process that saves by itself leaves the state as a whole to another."""
        has_own_disk = self.is_local_main_process and not manifest.record_file(target, 0).exists()
        return not (self.is_main_process or has_own_disk)

    def _add_own_files(self, target: Path, positional: Any, keywords: Any) -> Path:
        """To a state that was saved without this process."""
        with disk.write_errors_explained(target):
            target.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=disk.PARTIAL, dir=target) as place, portable_pickles():
                self._write(Path(place), positional, keywords)
                for name in {*disk.files_in(Path(place))} - {*manifest.listed_files(target)}:
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    disk.sync(Path(place, name))
                    Path(place, name).replace(target / name)
        return target

    def _hpu_generator(self) -> torch.Tensor | None:
        on_hpu = self.device.type == "hpu"
        return torch.get_device_module("hpu").get_rng_state() if on_hpu else None

    @contextmanager
    def _callers(self, method: str, state: Path) -> Iterator[CpuGroup]:
        """All processes, or this one alone: under DDP, many loops call on the main one only."""
        if self.distributed_type.value in _SHARDING:
            self._require_every_process(method)
            yield self._cpu_group
            return
        with roll_call(f"{method} {state} {self._backward_passes}") as all_are_here:
            yield self._cpu_group if all_are_here else CpuGroup(alone=True)

    def _require_every_process(self, method: str) -> None:
        try:
            self._cpu_group.any(False, _ARRIVAL if self.is_main_process else timedelta(0))
        except RuntimeError as error:
            raise GaudiError(
                f"The other processes did not come to {method}. With FSDP, DeepSpeed or "
                "automatic_checkpoint_naming, call it on every process, not under is_main_process."
            ) from error

    def _numbered_states(self) -> Folder:
        return Folder(Path(self.project_dir, "checkpoints"), self._cpu_group, _PREFIX)

    def load_state(
        self, input_dir: str | os.PathLike[str] | None = None, *positional: Any, **keywords: Any
    ) -> Path | None:
        """Returns the folder that was loaded, or None if no numbered state was ever finished."""
        if input_dir is None:
            newest = self._newest_whole_state()
            return newest and self._load(newest, self._cpu_group, positional, keywords)
        with self._callers("load_state", state := Path(input_dir).expanduser()) as group:
            checks = self.is_local_main_process or group.size == 1
            require_whole(state, stock_layout.inspect_accelerates, group, checks)
            self._loaded_state, self._start = state, None
            return self._load(state, group, positional, keywords)

    def _load(self, state: Path, group: CpuGroup, positional: Any, keywords: Any) -> Path:
        options = positional[0] if positional else keywords.get("load_kwargs")
        if self._checks_pickles and (options or {}).get("weights_only") is not False:
            with group.together():  # Accelerate would run whatever a custom object holds.
                stock_layout.require_safe_pickles(state)
        if self.device.type == "hpu" and self.distributed_type.value == "MULTI_HPU":
            keywords.setdefault("map_location", "cpu")  # A second copy may not fit on the card.
        for model, optimizer in zip(self._models, self._optimizers, strict=False):
            make_fsdp1_state(self, model, optimizer)
        with stateless_optimizers_loadable(self._optimizers if self.is_fsdp2 else []):
            super().load_state(str(state), *positional, **keywords)
        self._load_record(state)
        return state

    def _newest_whole_state(self) -> Path | None:
        if not self.project_configuration.automatic_checkpoint_naming:
            raise GaudiError("load_state needs a folder, or automatic_checkpoint_naming.")
        folder = self._numbered_states()
        choice = folder.newest_intact(stock_layout.inspect_accelerates)
        report(choice.notices)
        self._passed_over, self._start = choice.passed_over, choice.start
        # Or the next save would be numbered 0, and never be the newest.
        if choice.checkpoint and (number := folder.number_of(choice.checkpoint)) is not None:
            self.project_configuration.iteration = max(self.save_iteration, number + 1)
        return choice.checkpoint

    def _load_record(self, state: Path) -> None:
        """By the files alone: whether the processes have met for this call is a matter of time."""
        file = manifest.record_file(state, self.process_index)
        record = json.loads(file.read_text()) if file.exists() else {}
        if record.get("hpu") and self.device.type == "hpu":
            torch.get_device_module("hpu").set_rng_state(to_tensor(record["hpu"]))
        if not record and (first := manifest.record_file(state, 0)).exists():
            record = json.loads(first.read_text())
            # Accelerate keeps its count of micro-batches with each process's generators.
            self.step = load(state / "random_states_0.pkl").get("step", self.step)
        start = self.process_index - self.local_process_index
        on_this_machine = range(start, start + (launcher.local_size() or 1))
        recorded = (manifest.record_file(state, rank).exists() for rank in on_this_machine)
        if (size := record.get("world size", self.num_processes)) != self.num_processes:
            cause = f"the world size was {size} and is {self.num_processes}"
        elif record and not all(recorded):
            cause = "only a process that called save_state has its generators in it"
        else:
            return
        report([f"The resume from {state} is not exact: {cause}."])


def _of_an_earlier_save(state: Path) -> list[str]:
    """The manifest lacks the files of a process that came late."""
    late = (*state.glob("random_states_*.pkl"), *state.glob(manifest.record_file(state, "*").name))
    return [*manifest.listed_files(state), *(file.name for file in late)]
