"""The sizes and checksums of a checkpoint's files."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.checkpoints import disk

NAME = "gaudi_manifest.json"
FORMAT = 1
_THREADS = 8
_CHUNK_BYTES = 2**18


def record_file(checkpoint: Path, rank: int | str) -> Path:
    """What one rank needs for an exact resume. It also marks the checkpoint as ours."""
    return checkpoint / f"gaudi_resume_{rank}.json"


def is_ours(checkpoint: Path) -> bool:
    records = checkpoint.glob(record_file(checkpoint, "*").name)
    return (checkpoint / NAME).exists() or any(file.exists() for file in records)


def seal(checkpoint: Path) -> None:
    """Write the manifest, and bring every file to the disk. The sums are made during that wait."""
    names = disk.files_in(checkpoint)
    files = [checkpoint / name for name in names]
    with ThreadPoolExecutor(_THREADS) as syncing, ThreadPoolExecutor(_THREADS) as summing:
        synced = syncing.map(disk.sync, files)
        entries = dict(zip(names, summing.map(_entry, files), strict=True))
        manifest = {"format": FORMAT, "files": entries, "xxh3_128": _checksum_of(entries)}
        (checkpoint / NAME).write_text(json.dumps(manifest, indent=1))
        disk.sync(checkpoint / NAME)
        list(synced)


def listed_files(checkpoint: Path) -> list[str]:
    """Empty if there is no manifest that can be read."""
    try:
        return list(_read(checkpoint))
    except _Unreadable:
        return []


def find_damage(checkpoint: Path, skipped: tuple[str, ...] = ()) -> str | None:
    """Say which file is not as it was saved, if any, but for names that start with `skipped`."""
    try:
        entries = {k: entry for k, entry in _read(checkpoint).items() if not k.startswith(skipped)}
    except _Unreadable as error:
        return f"{checkpoint / NAME} {error}"
    files = [checkpoint / name for name in entries]
    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(_difference, files, entries.values())), None)


class _Unreadable(Exception):
    pass


def _read(checkpoint: Path) -> dict[str, dict[str, Any]]:
    try:
        manifest = json.loads((checkpoint / NAME).read_bytes())
        # A later format must sum its number too, so that this tells it from an altered digit.
        summed_as_ours = _checksum_of(manifest.get("files")) == manifest.get("xxh3_128")
        if manifest["format"] <= FORMAT or summed_as_ours:
            if manifest["format"] != FORMAT or not summed_as_ours:
                raise _Unreadable("was altered: its checksum differs")
            return dict(manifest["files"])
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
