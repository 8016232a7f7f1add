"""Builds the simulator's C++ part on first use, into a cache outside the package."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent / "native"


class SimulatorError(RuntimeError):
    """The simulated Gaudi can't start here."""


def native_library() -> Path:
    """Return the shared library for this torch, building it if need be. Imports no torch."""
    library = _cache_folder() / f"device-{_fingerprint()}.so"
    if library.exists():
        return library
    compiler = _find_compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):  # Ranks start together.
            if not library.exists():
                _compile(compiler, library)
    except OSError as error:
        raise SimulatorError(
            f"The simulated Gaudi can't be built in {library.parent}: {error}. "
            "Set GAUDI_SIMULATOR_CACHE to a folder that you can write to."
        ) from error
    return library


def _cache_folder() -> Path:
    if chosen := os.environ.get("GAUDI_SIMULATOR_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "optimum-gaudi-ext"


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SimulatorError("The simulated Gaudi needs torch, which is not installed.")
    return Path(spec.origin).parent


def _fingerprint() -> str:
    digest = hashlib.sha256(platform.machine().encode())
    for file in [_torch_folder() / "version.py", Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise SimulatorError(
        "The simulated Gaudi needs a C++20 compiler, once, and found none (looked for "
        f"{', '.join(command[0] for command in candidates)}). Install one, for example with "
        "`apt-get install g++`, or name yours in the variable CXX."
    )


def _compile(compiler: list[str], library: Path) -> None:
    print("Building the simulated Gaudi. This happens once, in under a minute.", file=sys.stderr)
    torch_folder = _torch_folder()
    unfinished = library.with_suffix(".partial")
    command = [
        *compiler,
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={_torch_abi()}",
        f"-I{torch_folder / 'include'}",
        str(SOURCES / "library.cpp"),
        # No run path: torch has loaded these by then, so environments can share one build.
        *(f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu"),
        *("-o", str(unfinished)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        unfinished.unlink(missing_ok=True)
        raise SimulatorError(
            f"{compiler[0]} could not build the simulated Gaudi against torch "
            f"{importlib.metadata.version('torch')}. It needs C++20; name another compiler in the "
            f"variable CXX. The compiler said:\n{result.stderr[:3000]}"
        )
    unfinished.replace(library)


def _torch_abi() -> str:
    # Asked in another process: importing torch here would fix the SDK's mode.
    return subprocess.run(
        [sys.executable, "-c", "import torch; print(int(torch.compiled_with_cxx11_abi()))"],
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.split()[-1]
