"""The facts that files and `hl-smi` give, with nothing imported and no device opened."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from optimum_gaudi_ext import __version__
from optimum_gaudi_ext.cli.doctor import variables
from optimum_gaudi_ext.runtime.hl_smi import Card, ask_hl_smi
from optimum_gaudi_ext.runtime.sdk import is_installed

ROOT = Path("/")
_HABANA_PCI_VENDOR = "0x1da3"
_PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "optimum-habana", "peft", "trl")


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
    driver, cards, failure = ask_hl_smi(timeout)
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
