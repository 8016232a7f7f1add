"""Replaces a saved model all at once."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from optimum_gaudi_ext.checkpoints import disk, manifest
from optimum_gaudi_ext.runtime.saving import portable_pickles

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@contextlib.contextmanager
def staged_model(target: Path, rank: int) -> Iterator[Path]:
    """Yields where to write. No other rank takes part, since scripts often save on one alone."""
    staging, real = target / f"{disk.PARTIAL}model-{rank}", Path(os.path.abspath(target))
    staged = staging / (real.name or "model")
    try:
        with disk.write_errors_explained(target), portable_pickles():
            shutil.rmtree(staging, ignore_errors=True)
            staged.mkdir(parents=True)
            if (target / "README.md").is_file():  # PEFT adds to the model card that it finds.
                shutil.copyfile(target / "README.md", staged / "README.md")
            yield staged
            for name in disk.files_in(staged):
                disk.sync(staged / name)
            # Old weights that are sharded otherwise could be loaded in place of the new.
            outdated = _weight_files(target) if _weight_files(staged) else []
            # The target may be a checkpoint, and this model is then part of it.
            manifest.amend(target, [*manifest.present_files(staged), *outdated], staged)
            # With --save_on_each_node, a later rank may share this disk with the first.
            (disk.move_files if rank else disk.publish)(staged, target, outdated)
            shutil.rmtree(staged, ignore_errors=True)
            if any(staging.iterdir()):  # A subclass's `_save` may write beside the folder.
                disk.move_files(staging, real.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _weight_files(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name)]
