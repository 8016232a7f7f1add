"""Tells an earlier run's checkpoints from those of the run that started last in a folder.

Each checkpoint notes those with higher numbers that its run found there.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from optimum_gaudi_ext.checkpoints import manifest

KEY = "earlier_runs"


def note(checkpoints: Iterable[Path]) -> dict[str, str]:
    return {checkpoint.name: _identity(checkpoint) for checkpoint in checkpoints}


def still_there(folder: Path, noted: Mapping[str, str]) -> set[Path]:
    """Those that no later save has replaced."""
    paths = {folder / name: identity for name, identity in noted.items()}
    return {path for path in paths if path.is_dir() and _identity(path) == paths[path]}


def superseded(checkpoints: Iterable[Path]) -> set[Path]:
    found = set()
    for checkpoint in checkpoints:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # It is damaged.
            record = json.loads(manifest.record_file(checkpoint, 0).read_bytes())
            found |= still_there(checkpoint.parent, record.get(KEY, {}))
    return found


def _identity(checkpoint: Path) -> str:
    checksum = xxhash.xxh3_128()
    records = checkpoint.glob(manifest.record_file(checkpoint, "*").name)
    with contextlib.suppress(OSError):
        checksum.update(min(records, default=checkpoint / "trainer_state.json").read_bytes())
    return checksum.hexdigest()
