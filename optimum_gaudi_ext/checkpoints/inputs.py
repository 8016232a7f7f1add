"""Finds what a job reads among what it is about to delete or replace."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def holders(source: str | Path, places: Iterable[Path]) -> list[Path]:
    """Those of `places` that are `source`, or hold it or one of its files, through any links."""
    read = [source] if os.path.exists(source) else []
    if os.path.isdir(source) and os.access(source, os.R_OK):
        read += filter(os.path.isfile, Path(source).iterdir())
    real = [Path(os.path.realpath(path)) for path in read]
    reached = {folder for path in real for folder in (path, *path.parents)}
    return [place for place in places if Path(os.path.realpath(place)) in reached]


def sources_of(*loaded: Any) -> set[str]:
    """Where these models, the models within them, and these tokenizers were loaded from."""
    parts = [
        *loaded,
        *(inner for one in loaded if hasattr(one, "modules") for inner in one.modules()),
    ]
    parts += [one.tokenizer for one in parts if hasattr(one, "tokenizer")]  # A processor's.
    names = (getattr(part, "name_or_path", None) for part in parts)
    return {os.fspath(name) for name in names if name and isinstance(name, str | os.PathLike)}
