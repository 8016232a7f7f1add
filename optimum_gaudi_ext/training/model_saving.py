"""`save_model`: the folder holds the old model or the new one, at any moment."""

import contextlib
from pathlib import Path

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints import disk
from optimum_gaudi_ext.training.checkpoints.engines import uncompiled
from optimum_gaudi_ext.training.checkpoints.folder import Folder
from optimum_gaudi_ext.training.checkpoints.model_files import staged_model
from optimum_gaudi_ext.training.models import stock_model
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class ModelSavingMixin(GaudiTrainerBase):
    _folder: Folder | None = None  # While this trainer holds its lock.
    _writing: Path | None = None  # Where a checkpoint is being written.
    _write_error: BaseException | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        target = Path(str(output_dir or self.args.output_dir))
        if self._writing:
            try:
                with disk.write_errors_explained(target):
                    self._write_model(target)
            except disk.WriteError as error:  # Raised later: the other ranks may wait at a barrier.
                self._write_error = error.__cause__
            return
        notices: list[str] = []
        with contextlib.ExitStack() as stack:
            if self.args.should_save and not self._saves_zero_shards:
                notices = stack.enter_context(self._locked_unless_held(target))
                target = stack.enter_context(staged_model(target, self.args.process_index))
            self._write_model(target)
        self._planner.report(notices)  # Only now, or --gaudi_strict would cost the model.
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _write_model(self, folder: Path) -> None:
        if self.args.should_save and not self._planner.config_left_on_hub:
            self.gaudi_config.save_pretrained(str(folder))
        # Transformers 5.27 writes weights on rank 0 alone, even with --save_on_each_node.
        own_disk = self.args.process_index and (not self._folder or self._folder.is_keeper)
        with uncompiled(self), contextlib.ExitStack() as stack:
            model = None if self.model is None else stock_model(self.model)
            if own_disk and self.args.should_save and model is not None:
                stack.enter_context(swapped(model, "should_save_on_this_rank", bool))
            super().save_model(str(folder), _internal_call=True)

    def _locked_unless_held(self, target: Path) -> contextlib.AbstractContextManager[list[str]]:
        with disk.write_errors_explained(target):
            target.mkdir(parents=True, exist_ok=True)
        if self.args.process_index or (self._folder and target.samefile(self._folder.path)):
            return contextlib.nullcontext([])
        return disk.locked(target)

    @property
    def _saves_zero_shards(self) -> bool:
        """Then every rank writes DeepSpeed's own files, and there is no model to replace."""
        engine = self.deepspeed if self.is_deepspeed_enabled else None
        return bool(
            engine is not None
            and engine.zero_optimization_stage() == 3
            and not engine.zero_gather_16bit_weights_on_model_save()
        )
