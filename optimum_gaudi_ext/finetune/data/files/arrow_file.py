"""Reads Parquet files and data sets of the Hub, which need the `data` extra."""

import importlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.files.bounds import (
    MAX_VALUES,
    Allowance,
    check_columns,
    check_values,
    out_of_memory,
)
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.finetune.data.files.file_format import DataFile, FileFormat, Located
from optimum_gaudi_ext.planning.messages import GaudiError

_MAX_BYTES = 4 * (MAX_RECORD + MAX_VALUES)  # Of one record, in UTF-8 and with offsets.
_VALUE_BYTES = 100  # About what any value takes in Python.
_SMALL_FILE = 2_000_000


def _parquet_records(data: DataFile) -> Iterator[Located]:
    """Through Arrow itself: `datasets` would copy the file, or hold a whole row group."""
    path, columns = data.path, data.columns
    parquet = _library("pyarrow.parquet", f"{path} is Parquet, which")
    from pyarrow import ArrowException, types

    number = 0
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            schema, allowance = file.schema_arrow, Allowance(path)
            check_columns(str(path), len(schema))
            names, unread = columns.needed(str(path), schema.names), dict.fromkeys(schema.names)
            _check_expansion(path, file, names)
            # No record's size is known before it is unpacked. But a batch copies all categories.
            count = 64 if any(types.is_dictionary(schema.field(n).type) for n in names) else 1
            for batch in file.iter_batches(count, columns=names, use_threads=False):
                allowance.spend(_checked_size(f"{path}, record {number + 1}", batch))
                for record in batch.to_pylist():
                    number += 1
                    yield f"{path}, record {number}", unread | _unfilled(record)
    except MemoryError as error:
        raise out_of_memory(f"{path}, record {number + 1}") from error
    except (ArrowException, OSError, UnicodeError, RecursionError) as error:
        after = f" after record {number}" if number else ""
        raise GaudiError(f"{path} can't be read as Parquet{after}: {error}") from error


def _check_expansion(path: Path, file: Any, names: list[str]) -> None:
    """Arrow unpacks a record whole, and a few bytes can stand for any number of equal values."""
    from pyarrow import DictionaryArray, compute, parquet

    allowance, about = Allowance(path), file.metadata
    starts = tuple(f"{name}." for name in names)
    used = [at for at, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(starts)]
    for group in range(about.num_row_groups):
        for at in used:
            chunk = about.row_group(group).column(at)
            each = _VALUE_BYTES + max(file.schema.column(at).length, 0)
            allowance.spend(chunk.total_uncompressed_size + each * chunk.num_values)
    if path.stat().st_size > _SMALL_FILE:  # What follows holds a whole column of a row group.
        return
    with parquet.ParquetFile(path, read_dictionary=used) as coded:
        for group, at in itertools.product(range(about.num_row_groups), used):
            chunk = about.row_group(group).column(at)
            if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
                continue
            column = coded.reader.read_row_group(group, [at], use_threads=False).column(0)
            for array in itertools.chain.from_iterable(map(_with_parts, column.chunks)):
                if isinstance(array, DictionaryArray):
                    sizes = compute.binary_length(array.dictionary).take(array.indices)
                    allowance.spend(compute.sum(sizes).as_py() or 0)


def _checked_size(where: str, batch: Any) -> int:
    values = size = 0
    for array in itertools.chain.from_iterable(map(_with_parts, batch.columns)):
        values += len(array)
        if not (array.type.num_fields or hasattr(array, "dictionary")):
            size += array.get_total_buffer_size()
    check_values(where, values / len(batch))
    if size > _MAX_BYTES * len(batch):
        raise too_large(where)
    return size


def _with_parts(array: Any) -> Iterator[Any]:
    """The array, and those of its lists' items and of its fields, at any depth."""
    yield array
    if array.type.num_fields:
        for part in [array.values] if hasattr(array, "values") else array.flatten():
            yield from _with_parts(part)


@dataclass(frozen=True)
class HubDataSet:
    name: str
    config: str = ""
    split: str = ""

    def __str__(self) -> str:
        return self.name


def hub_records(source: HubDataSet, columns: Columns) -> Iterator[Located]:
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
    for number, record in enumerate(data, start=1):
        yield f"{source.name}, record {number}", unread | _unfilled(record)


def _unfilled(value: Any, depth: int = 0) -> Any:
    """Arrow gives each tool call the arguments of all, as nulls that a template would write."""
    if isinstance(value, list):
        return [_unfilled(item, depth) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] is not None or depth < 2)  # Records and messages.
    return {key: _unfilled(value[key], depth + 1) for key in kept}


def _library(name: str, about: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise GaudiError(
            f"{about} needs the data extra: pip install datasets ({error})."
        ) from error


PARQUET = FileFormat(("Parquet",), (".parquet", ".pq"), _parquet_records, is_binary=True)
