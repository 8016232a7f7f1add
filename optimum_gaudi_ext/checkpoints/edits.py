"""Makes what a job's own code writes into its checkpoints part of them, or undoes it.

While that code runs, the checkpoints that a resume needs have their files in an undo folder: the
small ones as copies, the large ones as hard links.
"""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

import xxhash

from optimum_gaudi_ext.checkpoints import disk, manifest

UNDO = "_gaudi_undo"  # --push_to_hub leaves out names that start with "_".
_NEW = "new"  # Holds the name of the checkpoint that is being saved.
_MOST_COPIED = 2**22
_BLOCK_BYTES, _MOST_BLOCKS = 2**12, 64


class Edits:
    """From now until `adopt`. `needed` are the checkpoints that a kill must leave whole."""

    def __init__(
        self, folder: Path, present: Collection[Path], needed: Collection[Path], new: Path | None
    ) -> None:
        self._undo, self._needed, self._new = folder / UNDO, needed, new
        self._before = {one: self._samples(one) for one in present if one != new}
        self._undo.mkdir()
        for checkpoint in needed:
            self._back_up(checkpoint)

    def note_new(self, checkpoint: Path) -> None:
        """From now on, a kill may leave it unfinished."""
        if not (self._undo / _NEW).exists():
            (self._undo / _NEW).write_text(checkpoint.name)
        self._back_up(checkpoint)

    def _back_up(self, checkpoint: Path) -> None:
        names, backup = manifest.listed_files(checkpoint), self._undo / checkpoint.name
        if not names or backup.exists():
            return
        draft = self._undo / f"{disk.PARTIAL}{checkpoint.name}"
        for name in (*names, manifest.NAME):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                is_small = (checkpoint / name).stat().st_size <= _MOST_COPIED
                (shutil.copyfile if is_small else os.link)(checkpoint / name, draft / name)
            except OSError:  # No room, or no links. The save itself may still succeed.
                (draft / name).unlink(missing_ok=True)
        draft.rename(backup)

    def adopt(self) -> None:
        """Only files that changed meanwhile are summed again, so earlier damage still shows."""
        for checkpoint, before in self._before.items():
            after = self._samples(checkpoint)
            changed = [name for name in {*before, *after} if before.get(name) != after.get(name)]
            manifest.amend(checkpoint, changed)
        if self._new:
            names = {*manifest.listed_files(self._new), *manifest.present_files(self._new)}
            manifest.amend(self._new, names)
        disk.delete(self._undo)

    def _samples(self, checkpoint: Path) -> dict[str, tuple[int, int, int]]:
        blocks = _MOST_BLOCKS if checkpoint in self._needed else 1
        samples = {}
        for name in manifest.present_files(checkpoint):
            with contextlib.suppress(OSError):
                samples[name] = _sample(checkpoint / name, blocks)
        return samples


def _sample(file: Path, blocks: int) -> tuple[int, int, int]:
    """Summing every checkpoint whole, twice for each save, would take longer than the save."""
    checksum = xxhash.xxh3_64()
    with file.open("rb", buffering=0) as stream:
        status = os.fstat(stream.fileno())
        stride = max(_BLOCK_BYTES, -(-status.st_size // blocks))
        for offset in range(0, status.st_size, stride):
            checksum.update(os.pread(stream.fileno(), _BLOCK_BYTES, offset))
    return status.st_ino, status.st_size, checksum.intdigest()


def undo(folder: Path) -> None:
    """Of edits that never ended. A new checkpoint that they had touched is marked as unfinished."""
    backups = folder / UNDO
    if not backups.is_dir():
        return
    name = (backups / _NEW).read_text() if (backups / _NEW).exists() else None
    new = folder / name if name else None
    if new and new.is_dir() and not _is_as_sealed(new):
        (new / manifest.UNFINISHED).touch()
    for backup in backups.iterdir():
        checkpoint = folder / backup.name
        is_ours = checkpoint == new or manifest.is_ours(checkpoint)
        if checkpoint.is_dir() and is_ours and manifest.find_damage(checkpoint):
            disk.move_files(backup, checkpoint)
    if new and new.is_dir() and not manifest.present_files(new):
        shutil.rmtree(new)
    disk.delete(backups)


def _is_as_sealed(checkpoint: Path) -> bool:
    unlisted = set(manifest.present_files(checkpoint)) - set(manifest.listed_files(checkpoint))
    return not unlisted and not manifest.find_damage(checkpoint)
