"""The sizes and checksums of a checkpoint's files."""

import json
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from optimum_gaudi_ext.checkpoints import disk
from optimum_gaudi_ext.planning.messages import GaudiError

NAME = "gaudi_manifest.json"
UNFINISHED = "checkpoint-is-incomplete.txt"  # The stock Trainer's mark.
IF_ON_PURPOSE = (
    f"If you changed a checkpoint on purpose, delete its {NAME} and gaudi_resume_*.json: it is "
    "then read as the stock Trainer's."
)
FORMAT = 1
_THREADS = 8
_CHUNK_BYTES = 2**18


def record_file(checkpoint: Path, rank: int | str) -> Path:
    """What one rank needs for an exact resume. It also marks the checkpoint as ours."""
    return checkpoint / f"gaudi_resume_{rank}.json"


def is_ours(checkpoint: Path) -> bool:
    records = checkpoint.glob(record_file(checkpoint, "*").name)
    return (checkpoint / NAME).exists() or any(file.exists() for file in records)


def present_files(checkpoint: Path) -> list[str]:
    """Those that a manifest could list."""
    names = (name for name in disk.files_in(checkpoint) if name not in (NAME, UNFINISHED))
    return [n for n in names if not n.startswith(disk.PARTIAL) and (checkpoint / n).is_file()]


def write(checkpoint: Path, added: Mapping[str, Path]) -> None:
    """Write the manifest, and bring every file to the disk.

    `added` are the job's own files, with where each lies now. A later save leaves them in place.
    """
    files = {**added, **{name: checkpoint / name for name in present_files(checkpoint)}}
    _write(checkpoint, _entries(files), added)


def amend(checkpoint: Path, names: Collection[str], staged: Path | None = None) -> None:
    """Take these files as they are now, or as `staged` has them. The manifest is put with them."""
    try:
        manifest = _read(checkpoint) if names else None
    except _Unreadable:
        return
    if manifest is None:
        return
    old, source = manifest["files"], staged or checkpoint
    new = {name: entry for name, entry in old.items() if name not in names}
    new |= _entries({name: source / name for name in names if (source / name).is_file()})
    if new != old:
        _write(source, new, {*manifest.get("added", ()), *(new.keys() - old.keys())})


def _entries(files: Mapping[str, Path]) -> dict[str, Any]:
    """The sums are made during the wait for the disk."""
    with ThreadPoolExecutor(_THREADS) as syncing, ThreadPoolExecutor(_THREADS) as summing:
        synced = syncing.map(disk.sync, files.values())
        entries = dict(zip(files, summing.map(_entry, files.values()), strict=True))
        list(synced)
    return entries


def _write(folder: Path, entries: dict[str, Any], added: Collection[str]) -> None:
    manifest = {"format": FORMAT, "files": entries, "xxh3_128": _checksum_of(entries)}
    if added := sorted(entries.keys() & set(added)):
        manifest["added"] = added
    # One that is there is replaced at one instant. A first one is in a folder that doesn't count.
    file = folder / NAME
    draft = folder / f"{disk.PARTIAL}{NAME}" if file.exists() else file
    draft.write_text(json.dumps(manifest, indent=1))
    disk.sync(draft)
    if draft != file:
        os.replace(draft, file)
        disk.sync_folders(folder)


def listed_files(checkpoint: Path, with_added: bool = True) -> list[str]:
    """Empty if there is no manifest that can be read."""
    try:
        manifest = _read(checkpoint)
    except _Unreadable:
        return []
    return [
        name for name in manifest["files"] if with_added or name not in manifest.get("added", ())
    ]


def find_damage(checkpoint: Path, skipped: tuple[str, ...] = ()) -> str | None:
    """Say which file is not as it was saved, if any, but for names that start with `skipped`."""
    try:
        listed = _read(checkpoint)["files"]
    except _Unreadable as error:
        return f"{checkpoint / NAME} {error}"
    entries = {name: entry for name, entry in listed.items() if not name.startswith(skipped)}
    files = [checkpoint / name for name in entries]
    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(_difference, files, entries.values())), None)


class _Unreadable(Exception):
    pass


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((checkpoint / NAME).read_bytes())
        # A later format must sum its number too, so that this tells it from an altered digit.
        summed_as_ours = _checksum_of(manifest.get("files")) == manifest.get("xxh3_128")
        if manifest["format"] <= FORMAT or summed_as_ours:
            if manifest["format"] != FORMAT or not summed_as_ours:
                raise _Unreadable("was altered: its checksum differs")
            return {**manifest, "files": dict(manifest["files"])}
    except FileNotFoundError:
        raise _Unreadable("is missing") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise _Unreadable(f"can't be read ({error!r})") from None
    raise GaudiError(
        f"{checkpoint / NAME} has format {manifest['format']}, and this release reads up to "
        f"{FORMAT}. Upgrade optimum-gaudi-ext."
    )


def _checksum_of(entries: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(entries, sort_keys=True).encode())


def _difference(file: Path, saved: dict[str, Any]) -> str | None:
    try:
        if (size := file.stat().st_size) != saved["size"]:
            return f"{file} has {size:,} bytes, not the {saved['size']:,} that were saved"
        return None if _entry(file) == saved else f"{file} was altered: its checksum differs"
    except FileNotFoundError:
        return f"{file} is missing"
    except (OSError, ValueError) as error:
        return f"{file} can't be read ({error})"


def _entry(file: Path) -> dict[str, Any]:
    checksum, size, chunk = xxhash.xxh3_128(), 0, memoryview(bytearray(_CHUNK_BYTES))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(chunk):
            checksum.update(chunk[:count])
            size += count
    return {"size": size, "xxh3_128": checksum.hexdigest()}
