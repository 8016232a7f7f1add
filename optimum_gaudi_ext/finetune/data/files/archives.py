"""A data file's bytes, unpacked if its name says that it is compressed."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from optimum_gaudi_ext.finetune.data.files.bounds import Allowance
from optimum_gaudi_ext.finetune.data.files.decoding import BLOCK, blocks
from optimum_gaudi_ext.planning.messages import GaudiError

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
LIBRARIES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD}


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in LIBRARIES else path


def unpacked(path: Path) -> Iterator[bytes]:
    if unpacked_name(path) == path:
        return blocks(path)
    if path.is_file():  # A checksum comes last, and until then damage looks like bad data.
        allowance = Allowance(path)
        for block in _decompressed(path):
            allowance.spend(len(block))
    return _decompressed(path)


def _decompressed(path: Path) -> Iterator[bytes]:
    name = LIBRARIES[path.suffix.lower()]
    try:
        with importlib.import_module(name).open(path) as file:
            while block := file.read(BLOCK):
                yield block
    except ImportError as error:
        fix = f"Run `pip install {name}`" if "." in name else "Use another Python"
        raise GaudiError(f"{path} needs {name}, which is missing. {fix}, or unpack it.") from error
    except Exception as error:  # Each library has its own.
        if cause := getattr(error, "strerror", None):
            raise GaudiError(f"{path} can't be read: {cause}.") from error
        raise GaudiError(
            f"{path} can't be unpacked, as it is cut short, damaged or no {path.suffix} file "
            f"({str(error) or 'it asks for too much memory'}). Fetch it again, or correct its name."
        ) from error
