"""What `hl-smi` says of this machine's cards. No device is opened."""

import re
import shutil
from dataclasses import dataclass

from optimum_gaudi_ext.runtime import child


@dataclass(frozen=True)
class Card:
    index: str
    module_id: str
    name: str
    memory_used: str


def ask_hl_smi(timeout: float) -> tuple[str | None, list[Card] | None, str | None]:
    """The driver's version, the cards, and what went wrong."""
    if (program := shutil.which("hl-smi")) is None:
        return None, None, None
    table = listing = child.run([program], timeout)
    # At the start of its cell: there is also a "Nic Driver Version".
    match = re.search(r"^\|\s*Driver Version:\s*(\d\S*)", table.output, re.MULTILINE)
    driver = match[1] if match else None
    if table.status == 0:
        query = ["-Q", "index,module_id,name,memory.used", "-f", "csv,noheader"]
        listing = child.run([program, *query], timeout)
    if listing.status != 0:
        return driver, None, f"hl-smi {listing.ending()}.{listing.last_lines()}"
    lines = [[cell.strip() for cell in line.split(",")] for line in listing.output.splitlines()]
    return (
        driver,
        [Card(*cells) for cells in lines if len(cells) == 4 and cells[0].isdecimal()],
        None,
    )
