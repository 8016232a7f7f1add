"""File operations that a kill or a power cut can't leave half done."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.files import write_atomically

PARTIAL = ".partial-"  # Whatever starts with this is unfinished, once its job is dead.
_SWITCH = ".switch"
_TORCH_WRITE_ERRORS = ("inline_container", "PytorchStreamWriter", "iostream error")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_locks: set[int] = set()
_lent: set[Path] = set()


class WriteError(GaudiError, OSError):
    """Both, since scripts catch a full disk as an `OSError`."""


def files_in(folder: Path) -> list[str]:
    found = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(file.relative_to(folder).as_posix() for file in found)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def sync_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync(Path(folder))


def delete(folder: Path) -> None:
    """It loses its name first, so that nobody finds half of it."""
    doomed = folder.with_name(f"{PARTIAL}old-{folder.name}")
    _remove(doomed)
    folder.rename(doomed)
    sync(folder.parent)
    _remove(doomed)


def read_file(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def replace_file(file: Path, content: bytes | None) -> None:
    """At one instant. With no content, it is deleted."""
    if read_file(file) == content:
        return
    if content is None:
        file.unlink()
    else:
        write_atomically(file, content, f"{PARTIAL}{file.name}")
    sync(file.parent)


def remove_unfinished_saves(folder: Path) -> None:
    resolve_links(folder)
    for unfinished in folder.glob(f"{PARTIAL}*"):
        _remove(unfinished)


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)


def publish(staged: Path, target: Path, outdated: Collection[str] = ()) -> None:
    """Put the synced files of `staged` into `target` and take `outdated` out, all at one instant.

    A folder with other things in it can't be swapped whole. So each name in it first becomes a
    link through `current`, which shows the old files, and one rename makes it show the new ones.
    """
    sync_folders(staged)
    if not target.exists():
        staged.rename(target)
        sync(target.parent)
        return
    resolve_links(target)
    switch = target / _SWITCH
    switch.mkdir()
    try:
        staged.rename(switch / "new")
        names = {*files_in(switch / "new"), *(n for n in outdated if (target / n).is_file())}
        if _link_old_files(target, switch, names):
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                through = os.path.relpath(switch / "current" / name, (target / name).parent)
                _relink(target / name, through, switch)
            _sync_parents(target, names)
            _relink(switch / "current", "new", switch)
            sync(switch)
        else:
            move_files(switch / "new", target, outdated)
    finally:
        resolve_links(target)


def _link_old_files(target: Path, switch: Path, names: Collection[str]) -> bool:
    """False on a file system without links."""
    try:
        for name in names:
            if (target / name).is_file():
                (switch / "old" / name).parent.mkdir(parents=True, exist_ok=True)
                os.link((target / name).resolve(), switch / "old" / name)
        (switch / "current").symlink_to("old")
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise
        return False
    sync_folders(switch)
    return True


def _relink(link: Path, destination: str, scratch: Path) -> None:
    (scratch / "link").symlink_to(destination)
    os.replace(scratch / "link", link)


def resolve_links(target: Path) -> None:
    """Turn the links of a `publish`, finished or not, back into the files that they show."""
    switch = target / _SWITCH
    if not switch.exists():
        return
    names = {*files_in(switch / "old"), *files_in(switch / "new")}
    for name in names:
        link, shown = target / name, switch / "current" / name
        if link.is_symlink() and _SWITCH in Path(os.readlink(link)).parts:
            if shown.exists():
                os.replace(shown, link)
            else:
                link.unlink()
    _sync_parents(target, names)
    shutil.rmtree(switch)


def move_files(staged: Path, target: Path, outdated: Collection[str] = ()) -> None:
    """Each file is whole, but they arrive one by one, the largest last."""
    names = files_in(staged)
    for name in sorted(names, key=lambda name: (staged / name).stat().st_size):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged / name, target / name)
    for name in set(outdated) - set(names):
        (target / name).unlink(missing_ok=True)
    _sync_parents(target, names)


def _sync_parents(target: Path, names: Collection[str]) -> None:
    for folder in {target, *((target / name).parent for name in names)}:
        if folder.exists():
            sync(folder)


@contextlib.contextmanager
def write_errors_explained(target: Path) -> Iterator[None]:
    """Neither torch nor safetensors raises an `OSError` for a full disk, or names it."""
    try:
        yield
    except GaudiError:
        raise
    except (OSError, RuntimeError, SafetensorError) as error:
        from_torch = any(sign in str(error) for sign in _TORCH_WRITE_ERRORS)
        if isinstance(error, RuntimeError) and not from_torch:
            raise
        place = next(path for path in (target, *target.absolute().parents) if path.exists())
        room = f"Is the disk full? It had {shutil.disk_usage(place).free / 2**20:,.0f} MB free. "
        other_cause = isinstance(error, OSError) and error.errno not in (None, *_NO_ROOM)
        raise WriteError(
            f"{target} could not be written ({str(error).splitlines()[0]}). "
            f"{'' if other_cause else room}What was saved before is untouched, and still resumes."
        ) from error


@contextlib.contextmanager
def locked(folder: Path, lends: bool = False) -> Iterator[list[str]]:
    """The lock is on the folder itself, so it ends with the process and leaves no file.

    If it `lends`, this process may take it again meanwhile. Yields what to tell the user.
    """
    notices: list[str] = []
    if (place := folder.resolve()) in _lent:
        yield notices
        return
    descriptor = os.open(folder, os.O_RDONLY)
    _locks.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GaudiError(
                f"Another job is running in {folder}, and holds its lock. Wait for it to end, or "
                "choose another output folder."
            ) from None
        except OSError as error:
            notices = [f"{folder} can't be locked ({error.strerror}). Start no second job in it."]
        if lends and not notices:
            _lent.add(place)
        yield notices
    finally:
        _lent.discard(place)
        if descriptor in _locks:
            _locks.remove(descriptor)
            os.close(descriptor)


def _close_inherited_locks() -> None:
    """Loader workers outlive a killed job by seconds, and would keep its restart out."""
    _lent.clear()
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
