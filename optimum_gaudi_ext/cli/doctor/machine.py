"""The facts that files and `hl-smi` give, with nothing imported and no device opened."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from optimum_gaudi_ext import __version__
from optimum_gaudi_ext.cli.doctor import child, variables
from optimum_gaudi_ext.runtime.sdk import is_installed

ROOT = Path("/")
_HABANA_PCI_VENDOR = "0x1da3"
_PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "optimum-habana", "peft", "trl")


@dataclass(frozen=True)
class Card:
    index: str
    module_id: str
    name: str
    memory_used: str


@dataclass(frozen=True)
class Machine:
    system: str
    python: str
    executable: str
    in_container: bool
    versions: dict[str, str | None]
    sdk_installed: bool
    sdk_version: str | None
    sdk_needs_torch: str | None
    driver_version: str | None
    pci_cards: int
    device_files: list[str]
    closed_device_files: list[str]
    cards: list[Card] | None  # None without an hl-smi that works.
    hl_smi_failure: str | None
    variables: dict[str, str]


def read_machine(timeout: float) -> Machine:
    sdk = importlib.util.find_spec("habana_frameworks")
    folders = (sdk and sdk.submodule_search_locations) or ()
    needed = (_read(Path(folder, "torch/required_version.txt")) for folder in folders)
    driver, cards, failure = _ask_hl_smi(timeout)
    devices = sorted([*ROOT.glob("dev/accel/accel[0-9]*"), *ROOT.glob("dev/hl[0-9]*")])
    vendors = [_read(file) for file in ROOT.glob("sys/bus/pci/devices/*/vendor")]
    markers = (ROOT / ".dockerenv", ROOT / "run/.containerenv")
    return Machine(
        system=platform.platform(),
        python=platform.python_version(),
        executable=sys.executable,
        in_container=any(map(os.path.exists, markers)) or "KUBERNETES_SERVICE_HOST" in os.environ,
        versions={"optimum-gaudi-ext": __version__, **{name: _version(name) for name in _PACKAGES}},
        sdk_installed=is_installed(),
        sdk_version=_version("habana-torch-plugin"),
        sdk_needs_torch=next(filter(None, needed), None),
        driver_version=driver or _read(ROOT / "sys/module/habanalabs/version"),
        pci_cards=vendors.count(_HABANA_PCI_VENDOR),
        device_files=[str(file) for file in devices],
        closed_device_files=[str(f) for f in devices if not os.access(f, os.R_OK | os.W_OK)],
        cards=cards,
        hl_smi_failure=failure,
        variables=variables.of_interest(),
    )


def _read(file: Path) -> str | None:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return None


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, KeyError, OSError, ValueError):
        return None  # Also what a pip that was interrupted leaves.


def _ask_hl_smi(timeout: float) -> tuple[str | None, list[Card] | None, str | None]:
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
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.output.splitlines()]
    return driver, [Card(*row) for row in rows if len(row) == 4 and row[0].isdecimal()], None
