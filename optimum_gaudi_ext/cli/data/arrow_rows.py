"""Reads Parquet files and data sets of the Hub, which need the `data` extra."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.data.columns import Columns
from optimum_gaudi_ext.cli.data.sources import HubDataSet
from optimum_gaudi_ext.planning.messages import GaudiError

_ROWS_AT_ONCE = 64


def parquet_rows(path: Path, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Through Arrow itself: `datasets` would copy the file, or hold a whole row group."""
    parquet = _library("pyarrow.parquet", f"{path} is Parquet, which")
    from pyarrow import ArrowException

    number = 0
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = columns.needed(str(path), file.schema_arrow.names)
            unread = dict.fromkeys(file.schema_arrow.names)
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", unread | _unfilled(row)
    except (ArrowException, OSError, UnicodeError) as error:
        after = f" after row {number}" if number else ""
        raise GaudiError(f"{path} can't be read as Parquet{after}: {error}") from error


def hub_rows(source: HubDataSet, columns: Columns) -> Iterator[tuple[str, Any]]:
    about = f"{source.name} is no file or folder here"
    datasets = _library("datasets", f"{about}, and a data set of the Hub")
    try:
        data = datasets.load_dataset(
            source.name, source.config or None, split=source.split or "train"
        )
    except Exception as error:  # The Hub's client and each format's reader have their own.
        raise GaudiError(
            f"{about}, and can't be loaded from the Hub: {error}\n"
            "A configuration and a split are named as OWNER/NAME:CONFIG:SPLIT."
        ) from error
    unread = dict.fromkeys(data.column_names)
    data = data.select_columns(columns.needed(source.name, data.column_names))
    for number, row in enumerate(data, start=1):
        yield f"{source.name}, row {number}", unread | _unfilled(row)


def _unfilled(value: Any, depth: int = 0) -> Any:
    """Arrow gives each tool call the arguments of all, as nulls that a template would write."""
    if isinstance(value, list):
        return [_unfilled(item, depth) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] is not None or depth < 2)  # Rows and messages.
    return {key: _unfilled(value[key], depth + 1) for key in kept}


def _library(name: str, about: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise GaudiError(
            f"{about} needs the data extra: pip install datasets ({error})."
        ) from error
