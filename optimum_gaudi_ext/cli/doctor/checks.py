"""From the machine's facts and the import check to problems, each with its fix."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from optimum_gaudi_ext.cli.doctor import variables
from optimum_gaudi_ext.cli.doctor.import_check import ImportCheck
from optimum_gaudi_ext.cli.doctor.machine import Machine
from optimum_gaudi_ext.planning.mode import LAZY_MODE_VARIABLE, VARIABLE_VALUES
from optimum_gaudi_ext.planning.precision import BF16_OPS_VARIABLE, FP32_OPS_VARIABLE

_RESTORE_TORCH = (
    "Start again from Intel's image, and install packages with a constraint that keeps its torch, "
    "as Dockerfile.gaudi does. Outside an image, run Intel's installer again."
)
_LOAD_DRIVER = "On the host, install Intel's driver and run `sudo modprobe habanalabs`."
_IMPORTS = {
    "python": ("Starting Python", "Check PYTHONPATH, sitecustomize.py and the .pth files."),
    "torch": ("Importing torch", "Reinstall torch."),
    "transformers": (
        "Importing Transformers",
        "Run `pip check`, and reinstall or remove the package that the error names.",
    ),
    "sdk": (
        "Loading the Gaudi SDK",
        "Fix the other problems first. If none is left, start again from Intel's image.",
    ),
    "kernels": ("Checking the kernels", "It needs a free card. If that has one, raise --timeout."),
}


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str
    fix: str


def problems(machine: Machine, check: ImportCheck) -> Iterator[Problem]:
    yield from _torch(machine, check)
    yield from _driver(machine)
    yield from _devices(machine, check)
    yield from _imports(machine, check)
    yield from _variables(machine)
    yield from _flags(check)
    for name, _, reason in check.kernels:
        if reason.startswith("on this card"):
            fix = "Training leaves it out by itself, and is slower. Please report this output."
            yield Problem("kernel", f"{name}: {reason}.", fix)


def notes(machine: Machine, check: ImportCheck) -> Iterator[str]:
    if not machine.sdk_installed and not _has_cards(machine):
        yield "There is no Gaudi here. `gaudi-ext rehearse` runs a job on a simulated one."
    if "simulated" in (machine.sdk_version or ""):
        yield "This SDK is the simulator's, which is first on PYTHONPATH."
    elif machine.sdk_installed and _torch_build(machine) == "cpu":
        yield "This torch is not Intel's build, so there is no lazy mode."
    if (_release(machine.versions["transformers"]) or (5, 3)) < (5, 3):
        yield "The Gaudi trainers need Transformers 5.3 or later. The arguments work on 4.55 too."
    if check.plan and "sdk" in check.failures:
        yield "The plan assumes that the SDK loads and finds a card."
    if check.other_flags:
        yield f"Left out of the plan, as no training flags: {', '.join(check.other_flags)}."


def _release(version: str | None) -> tuple[int, int] | None:
    match = re.match(r"(\d+)\.(\d+)", version or "")
    return (int(match[1]), int(match[2])) if match else None


def _differ(first: str | None, second: str | None) -> bool:
    return None not in (releases := (_release(first), _release(second))) and len({*releases}) == 2


def _has_cards(machine: Machine) -> bool:
    """Device files don't tell: a laptop's NPU has the same."""
    return bool(machine.pci_cards or machine.cards)


def _torch_build(machine: Machine) -> str | None:
    """Intel's has a commit in its version. Intel's "upstream" images hold the CPU build."""
    if (version := machine.versions["torch"]) is None:
        return None
    local = version.partition("+")[2]
    return "intel" if "git" in local or "hpu" in local else "cpu" if "cpu" in local else "pypi"


def _torch(machine: Machine, check: ImportCheck) -> Iterator[Problem]:
    if not machine.sdk_installed:
        return
    version, build = machine.versions["torch"], _torch_build(machine)
    if build == "pypi":
        message = f"torch {version} is PyPI's or another CUDA build: pip has replaced Intel's."
        yield Problem("torch_replaced", message, _RESTORE_TORCH)
    if _differ(version, machine.sdk_needs_torch):
        message = f"The SDK was built for torch {machine.sdk_needs_torch}, but this is {version}."
        yield Problem("torch_mismatch", message, _RESTORE_TORCH)
    elif build == "cpu" and "sdk" in check.failures and (check.plan or {}).get("mode") == "lazy":
        yield Problem(
            "torch_replaced",
            f"Lazy mode needs Intel's build of torch, and {version} is the stock one.",
            f"Drop --use_lazy_mode and {LAZY_MODE_VARIABLE}, or use a pytorch-installer image.",
        )


def _driver(machine: Machine) -> Iterator[Problem]:
    if _differ(machine.sdk_version, machine.driver_version):
        release = re.split(r"[^\d.]", machine.driver_version or "")[0]
        yield Problem(
            "driver_mismatch",
            f"The SDK is {machine.sdk_version}, but the driver is {machine.driver_version}.",
            f"Use the image of the driver's release (GAUDI_RELEASE={release} for Dockerfile.gaudi)"
            ", or install the SDK's release of the driver on the host.",
        )
    if machine.hl_smi_failure:
        fix = f"Look for habanalabs in the host's `dmesg`. {_LOAD_DRIVER}"
        yield Problem("hl_smi_failed", machine.hl_smi_failure, fix)


def _devices(machine: Machine, check: ImportCheck) -> Iterator[Problem]:
    if not machine.sdk_installed:
        if _has_cards(machine):
            yield Problem(
                "no_sdk",
                "This host has a Gaudi, but this Python has no SDK, so jobs would use the CPU.",
                "Use Intel's image. A virtual environment in it needs --system-site-packages.",
            )
        return
    seen = len(machine.device_files) if check.cards is None else check.cards
    if machine.closed_device_files and (not seen or check.cards is None):
        message = f"This user may not open {', '.join(machine.closed_device_files)}."
        yield Problem("no_access", message, "Join the group that owns them, or change their mode.")
    elif seen:
        return
    elif machine.pci_cards and not machine.driver_version:
        message = f"The PCI bus has {machine.pci_cards} Gaudi cards, but no driver is loaded."
        yield Problem("no_driver", message, _LOAD_DRIVER)
    elif machine.in_container and not machine.device_files:
        yield Problem(
            "no_device",
            "This container has no Gaudi device file (/dev/accel/accel*).",
            "Start it with `--runtime=habana -e HABANA_VISIBLE_DEVICES=all`. On Kubernetes, ask "
            "for the resource habana.ai/gaudi.",
        )
    else:
        fix = "Check that `hl-smi` lists one, and look for habanalabs in the host's `dmesg`."
        yield Problem("no_device", "The SDK is installed, but finds no card.", fix)


def _imports(machine: Machine, check: ImportCheck) -> Iterator[Problem]:
    for stage, (action, fix) in _IMPORTS.items():
        if (failure := check.failures.get(stage)) is None:
            continue
        if stage == "torch" and machine.sdk_installed:
            fix = _RESTORE_TORCH
        if "did not answer in time" in failure:
            fix = f"If this machine is only slow, raise --timeout. Otherwise: {fix}"
        yield Problem(f"{stage}_failed", f"{action} failed: {failure}", fix)


def _variables(machine: Machine) -> Iterator[Problem]:
    modules = {card.module_id for card in machine.cards or ()}
    for name, value in machine.variables.items():
        wrong = fix = None
        if meant := variables.meant(name):
            message = f"{name} is set, which looks like a typo: the SDK reads {meant}."
            yield Problem("misspelt_variable", message, f"Set {meant} instead, or unset it.")
        elif name == LAZY_MODE_VARIABLE and value not in VARIABLE_VALUES.values():
            wrong = "parts of the SDK read that differently"
            fix = "Set it to 1 for lazy mode or 0 for eager mode, or unset it."
        elif name == "HABANA_VISIBLE_MODULES":
            fix = "List ids from `hl-smi -Q module_id -f csv` with commas between, or unset it."
            listed = {part.strip() for part in value.split(",")}
            if not all(map(str.isdecimal, listed)):
                wrong = "that is no list of module ids"
            elif modules and all(map(str.isdecimal, modules)) and listed - modules:
                wrong = f"the modules here are {', '.join(sorted(modules))}"
        elif name in (BF16_OPS_VARIABLE, FP32_OPS_VARIABLE) and not (
            os.path.isfile(value) and os.access(value, os.R_OK)
        ):
            wrong = "no such file can be read, so the SDK keeps its own list"
            fix = "Name a file with one operator a line, or unset it."
        if wrong and fix:
            yield Problem("bad_variable", f"{name}={value!r} is set, and {wrong}.", fix)


def _flags(check: ImportCheck) -> Iterator[Problem]:
    for name, meant in check.misspelt_flags.items():
        message = f"{name} is no training flag, and looks like a typo."
        yield Problem("misspelt_flag", message, f"Write {meant}.")
    for text in filter(None, [check.failures.get("plan"), *check.notices]):
        if text.startswith(f"{LAZY_MODE_VARIABLE}='"):  # Reported with the variables.
            continue
        # The plan's messages give the cause in their first sentence, and then the fix.
        cause, *fix = re.split(r"(?<=\.) (?=[A-Z])|\n", text, maxsplit=1)
        yield Problem("plan", cause, fix[0] if fix else "Change the flags or the file.")
