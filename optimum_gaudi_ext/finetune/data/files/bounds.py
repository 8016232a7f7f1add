"""What one record and one file may hold, so that reading takes little memory and time."""

from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError

MAX_COLUMNS = 20_000  # More than a spreadsheet has.
MAX_VALUES = 1_000_000  # In a record whose values must be handled one by one.
_MAX_RATIO, _ALWAYS_UNPACKED = 1_000, 100_000_000  # The second is in bytes.


def check_columns(where: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise GaudiError(
            f"{where}: this record is over the limit of {MAX_COLUMNS:,} columns. Each record needs "
            "a line or an object of its own."
        )


def check_values(where: str, count: float) -> None:
    if count > MAX_VALUES:
        raise GaudiError(f"{where}: this record is over the limit of {MAX_VALUES:,} values.")


def out_of_memory(where: str) -> GaudiError:
    return GaudiError(
        f"{where}: this record holds too much for the memory that is left. Split it, or delete "
        "the columns that are not learnt."
    )


class Allowance:
    """How much a compressed file may unpack to. Only endless repeats pack so well."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._most = self._left = max(_ALWAYS_UNPACKED, _MAX_RATIO * path.stat().st_size)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise GaudiError(
                f"{self._path} is too large once unpacked: it holds over {self._most:,} bytes, and "
                f"the limit is {_MAX_RATIO:,} times its own size. It must repeat itself. If that "
                "is meant, save it as JSON Lines or text, uncompressed."
            )
