"""The types of file that hold records in columns. Any other file is read as plain text."""

from pathlib import Path

from optimum_gaudi_ext.finetune.data.files import arrow_file, csv_file, json_file
from optimum_gaudi_ext.finetune.data.files.archives import unpacked_name
from optimum_gaudi_ext.finetune.data.files.file_format import FileFormat

FILE_FORMATS = (
    json_file.JSON,
    csv_file.CSV,
    arrow_file.PARQUET,
)
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")  # Those that are taken from a folder.


def format_of(path: Path) -> FileFormat | None:
    suffix = unpacked_name(path).suffix.lower()
    return next((kind for kind in FILE_FORMATS if suffix in kind.suffixes), None)


def is_data(path: Path) -> bool:
    return bool(format_of(path)) or unpacked_name(path).suffix.lower() in TEXT_SUFFIXES


def formats_in_words() -> str:
    *others, last = ("plain text", *(name for kind in FILE_FORMATS for name in kind.names))
    return f"{', '.join(others)} or {last}"
