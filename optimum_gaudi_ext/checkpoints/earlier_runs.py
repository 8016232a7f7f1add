"""Tells an earlier run's checkpoints from those of the run that started last in a folder.

Before it does any work, a run notes the checkpoints that it finds there and does not descend
from. The note lies in the folder for as long as any of them does. Each new checkpoint has a copy,
which tells its ancestors, and makes it differ from the one that it replaces.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from optimum_gaudi_ext.checkpoints import disk, manifest
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import sealed

KEY = "earlier_runs"
FILE = ".gaudi-start.json"


@dataclass(frozen=True)
class Start:
    """Both map a checkpoint to its identity."""

    earlier: dict[str, str] = field(default_factory=dict)  # By name.
    # By path: the one of another folder that the run came from, until it has one of its own.
    origin: dict[str, str] = field(default_factory=dict)

    def checked_origin(self) -> Path | None:
        for path, identity in self.origin.items():
            if _identity(Path(path)) != identity:
                raise GaudiError(
                    f"The run that started last came from {path}, and has no checkpoint of its own "
                    "yet. That one is gone or has changed. Name the checkpoint to go on from."
                )
            return Path(path)
        return None


def last_start(folder: Path, checkpoints: Iterable[Path]) -> Start:
    try:
        start = Start(**sealed.loads((folder / FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):  # Release 0.2.0 kept only the copies.
        return Start(note(path for one in checkpoints for path in _noted_by(one)))
    except (OSError, ValueError, TypeError) as error:
        raise GaudiError(
            f"{folder / FILE}, which tells the last run's checkpoints from earlier ones, can't be "
            f"read ({error}). Name the checkpoint to go on from."
        ) from error
    return Start(note(still_there(folder, start.earlier)), start.origin)


def new_start(folder: Path, checkpoints: Sequence[Path], origin: Path | None) -> Start:
    """Of a run from `origin`, or else from zero. The folder's `checkpoints` come oldest first."""
    if origin is None:
        return Start(note(checkpoints))
    same = [one for one in checkpoints if one.resolve() == origin.resolve()]
    if not same:
        return Start(note(checkpoints), {str(origin.resolve()): _identity(origin)})
    origin = same[-1]
    others = {*checkpoints[checkpoints.index(origin) + 1 :], *_noted_by(origin)}
    others |= {one for one in checkpoints if origin in _noted_by(one)}
    with contextlib.suppress(GaudiError):  # Naming a checkpoint is the way out of that.
        if origin.name not in (earlier := last_start(folder, checkpoints).earlier):
            others |= {folder / name for name in earlier}
    return Start(note(others))


def write(folder: Path, start: Start) -> None:
    disk.replace_file(folder / FILE, sealed.dumps(asdict(start)) if start != Start() else None)


def note(checkpoints: Iterable[Path]) -> dict[str, str]:
    return {checkpoint.name: _identity(checkpoint) for checkpoint in sorted(set(checkpoints))}


def still_there(folder: Path, noted: Mapping[str, str]) -> set[Path]:
    """Those that no later save has replaced."""
    paths = {folder / name: identity for name, identity in noted.items()}
    return {path for path in paths if path.is_dir() and _identity(path) == paths[path]}


def _noted_by(checkpoint: Path) -> set[Path]:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It is damaged.
        record = json.loads(_first_record(checkpoint).read_bytes())
        return still_there(checkpoint.parent, record.get(KEY, {})) - {checkpoint}
    return set()


def _identity(checkpoint: Path) -> str:
    checksum = xxhash.xxh3_128()
    with contextlib.suppress(OSError):
        checksum.update(_first_record(checkpoint).read_bytes())
    return checksum.hexdigest()


def _first_record(checkpoint: Path) -> Path:
    records = checkpoint.glob(manifest.record_file(checkpoint, "*").name)
    # A save that was killed as it replaced the checkpoint leaves links to nothing.
    return min(filter(os.path.exists, records), default=checkpoint / "trainer_state.json")
