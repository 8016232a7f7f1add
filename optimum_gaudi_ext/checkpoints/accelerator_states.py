"""`save_state` and `load_state`, with the guarantees of the trainer's checkpoints."""

import json
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from optimum_gaudi_ext.checkpoints import earlier_runs, manifest, stock_layout
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Folder, require_whole
from optimum_gaudi_ext.checkpoints.generators import to_plain, to_tensor
from optimum_gaudi_ext.checkpoints.loading import stateless_optimizers_loadable
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime.attributes import swapped

if TYPE_CHECKING:
    from accelerate import Accelerator as _Stock
else:
    _Stock = object

_PREFIX = "checkpoint_"
_ARRIVAL = timedelta(minutes=10)


class SafeStates(_Stock):  # type: ignore[misc]
    _cpu_group: CpuGroup
    _passed_over: frozenset[int] = frozenset()
    _loaded_state: Path | None = None
    _start: Start | None = None  # Until its first save, a loop may be one that only evaluates.

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, *positional: Any, **keywords: Any
    ) -> Path:
        self._require_every_process()
        project = self.project_configuration
        if not project.automatic_checkpoint_naming:
            if output_dir is None:
                raise GaudiError("save_state needs a folder, or automatic_checkpoint_naming.")
            target = Path(output_dir)
            target = target.resolve() if target.name in ("", "..") else target
            # A folder that is there may be a mount of its own, in a parent that can't be written.
            place = target if self._cpu_group.any(target.is_dir()) else target.parent
            return self._save_whole(Folder(place, self._cpu_group), target, positional, keywords)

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
        with folder.staged(target, manifest.listed_files, adopts=False) as staged:
            if self._save_model_state_pre_hook:  # A hook may name the folder by itself.
                target.mkdir(exist_ok=True)
            super().save_state(str(staged), *positional, **keywords)
            record: dict[str, Any] = {
                "world size": self.num_processes,
                "hpu": to_plain(self._hpu_generator()),
            }
            if self._start:
                record[earlier_runs.KEY] = self._start.earlier
            manifest.record_file(staged, self.process_index).write_text(json.dumps(record))
        return target

    def _hpu_generator(self) -> torch.Tensor | None:
        on_hpu = self.device.type == "hpu"
        return torch.get_device_module("hpu").get_rng_state() if on_hpu else None

    def _require_every_process(self) -> None:
        try:
            self._cpu_group.any(False, _ARRIVAL if self.is_main_process else timedelta(0))
        except RuntimeError as error:
            raise GaudiError(
                "The other processes did not come to save_state. Call it on every process, not "
                "under is_main_process: each has generators of its own to save."
            ) from error

    def _numbered_states(self) -> Folder:
        return Folder(Path(self.project_dir, "checkpoints"), self._cpu_group, _PREFIX)

    def load_state(
        self, input_dir: str | os.PathLike[str] | None = None, *positional: Any, **keywords: Any
    ) -> Path | None:
        """Returns the folder that was loaded, or None if no numbered state was ever finished."""
        if input_dir is not None:
            state = Path(input_dir).expanduser()
            require_whole(
                state, stock_layout.inspect_accelerates, self._cpu_group, self.is_local_main_process
            )
            self._loaded_state, self._start = state, None
        elif (newest := self._newest_whole_state()) is not None:
            state = newest
        else:
            return None
        options = positional[0] if positional else keywords.get("load_kwargs")
        if (options or {}).get("weights_only") is not False:
            with self._cpu_group.together():  # Accelerate would run whatever a custom object holds.
                stock_layout.require_safe_pickles(state)
        if self.device.type == "hpu" and self.distributed_type.value == "MULTI_HPU":
            keywords.setdefault("map_location", "cpu")  # A second copy may not fit on the card.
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
        file = manifest.record_file(state, self.process_index)
        record = json.loads(file.read_text()) if file.exists() else {}
        if record.get("hpu") and self.device.type == "hpu":
            torch.get_device_module("hpu").set_rng_state(to_tensor(record["hpu"]))
        if (size := record.get("world size", self.num_processes)) != self.num_processes:
            report(
                [
                    f"The resume from {state} is not exact: the world size was {size} and is "
                    f"{self.num_processes}."
                ]
            )
