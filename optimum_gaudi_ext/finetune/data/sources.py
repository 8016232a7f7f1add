"""Finds what `--data` names: files, folders, patterns and data sets of the Hub."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from optimum_gaudi_ext.finetune.data.files.archives import LIBRARIES, unpacked_name
from optimum_gaudi_ext.finetune.data.files.arrow_file import HubDataSet
from optimum_gaudi_ext.finetune.data.files.decoding import Note
from optimum_gaudi_ext.finetune.data.files.registry import format_of, formats_in_words, is_data
from optimum_gaudi_ext.finetune.job import RUN_FILE
from optimum_gaudi_ext.planning.messages import GaudiError

_OTHER_FORMATS = (
    *(".arrow", ".doc", ".docx", ".ods", ".pdf", ".xls", ".xlsx"),
    *(".tar", ".tgz", ".zip"),
)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(:[^:]*){0,2}")
_NOT_DATA = ("readme", "license", "licence")
_CLUTTER = (".", "~$", "__MACOSX", "__pycache__")
_POINTER = re.compile(
    rb"(\xef\xbb\xbf)?(version https://git-lfs\.github\.com/spec/|(?P<annex>/annex/objects/))"
)
_FOR_TESTING = re.compile(r"(^|[/_.-])(test|val|valid|validation|dev|eval)([/_.-]|$)")


Source = Path | HubDataSet


def what_is_read() -> str:
    return (
        f"The data must be {formats_in_words()}. A file's name must end in .parquet if it is "
        f"Parquet, and in {' or '.join(LIBRARIES)} if it is compressed."
    )


def find_sources(names: Sequence[str], note: Note, without: Sequence[Source] = ()) -> list[Source]:
    """Each once, in an order that depends on the names alone, and none of those in `without`."""
    taken = set(map(_identity, without))
    found: list[Source] = []
    for name in names:
        path = Path(os.path.expanduser(name))
        if not name:
            raise GaudiError("The name of the data is empty. Name a file, a folder or a data set.")
        if os.path.isdir(path):
            found += _in_folder(path, taken, note)
        elif os.path.lexists(path):
            found.append(_supported(path))
        elif matches := sorted(glob.glob(str(path), recursive=True)):
            found += _without_copies([Path(one) for one in matches if os.path.isfile(one)], note)
        else:
            found.append(_on_the_hub(name, path))
    for source in found:
        _refuse_a_pointer(source)
    unique: dict[Source, Source] = {}
    for source in found:
        if unique.setdefault(_identity(source), source) is not source:
            note(f"{source} is named more than once, and read once.")
    if unique and unique.keys() <= taken:
        note("All of it is in --eval_data too, so the loss there is not a held-out one.")
        return list(unique.values())
    for key in sorted(unique.keys() & taken, key=str):
        note(f"{unique.pop(key)} is in --eval_data, so it is not trained on.")
    return list(unique.values())


def _identity(source: Source) -> Source:
    return Path(os.path.realpath(source)) if isinstance(source, Path) else source


def _refuse_a_pointer(source: Source) -> None:
    with suppress(OSError):  # The reader names such a fault.
        is_small = isinstance(source, Path) and source.is_file() and source.stat().st_size < 1024
        if is_small and (found := _POINTER.match(Path(str(source)).read_bytes())):
            fetch = "git annex get" if found["annex"] else "git lfs pull"
            raise GaudiError(
                f"{source} is a {'git-annex' if found['annex'] else 'Git LFS'} pointer, not the "
                f"data. Fetch the file with `{fetch}`."
            )


def _supported(path: Path) -> Path:
    inner, kind = unpacked_name(path), format_of(path)
    if inner != path and kind and kind.is_binary:
        raise GaudiError(
            f"{path}: {kind.names[0]} is not read from an archive. If this file opens as it is, "
            f"name it {inner.name}. If not, unpack it."
        )
    if not kind and inner.suffix.lower() in _OTHER_FORMATS:
        raise GaudiError(
            f"{path}: the data must be {formats_in_words()}. Unpack it, or save it as one of those."
        )
    return path


def _without_copies(files: list[Path], note: Note) -> list[Path]:
    """An archive often stays beside the file that was unpacked from it. That one sorts first."""
    first: dict[Path, Path] = {}
    for file in files:
        if (kept := first.setdefault(unpacked_name(file), file)) != file:
            note(f"{file} is left out, as a copy of {kept.name}. To read it too, name it.")
    return list(map(_supported, first.values()))


def _on_the_hub(name: str, path: Path) -> HubDataSet:
    """A mistyped path is not sent to the Hub."""
    found = _HUB_NAME.fullmatch(name)
    is_a_file = is_data(path) or path.suffix.lower() in (*_OTHER_FORMATS, *LIBRARIES)
    if not found or os.path.exists(found[1]) or is_a_file:
        raise GaudiError(f"{name} can't be read: there is no such file or folder.")
    return HubDataSet(*name.split(":"))


def _in_folder(folder: Path, taken: set[Source], note: Note) -> list[Path]:
    files, others = [], []
    for path in _walk(folder):
        if not is_data(path) or unpacked_name(path).stem.lower() in _NOT_DATA:
            others.append(path.name)
        else:
            files.append(path)
    files = _without_copies(files, note)
    if not files:
        raise GaudiError(
            f"The folder {folder} holds no file of {formats_in_words()} to learn from."
        )
    if others:
        note(f"Left out of {folder}, as no data: {', '.join(others[:5])} ({len(others)} in all).")
    tests = [file for file in files if _FOR_TESTING.search(str(file.relative_to(folder)).lower())]
    if len(tests) < len(files) and (tests := [t for t in tests if _identity(t) not in taken]):
        note(f"{tests[0]} is read with the rest. To hold it out, name it in --eval_data.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise GaudiError(f"{folder} can't be read: {error.strerror}.") from error
    for path in paths:
        if not path.name.startswith(_CLUTTER) and not os.path.exists(path / RUN_FILE):
            yield from _walk(path) if path.is_dir() else [path]
