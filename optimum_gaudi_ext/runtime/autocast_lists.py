"""Hands autocast's operator lists to the SDK, as files that only this process owns."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimum_gaudi_ext.planning.inputs import OpLists
from optimum_gaudi_ext.planning.precision import BF16_OPS_VARIABLE, FP32_OPS_VARIABLE
from optimum_gaudi_ext.runtime import environment

# The user's lists and ours, as they were when this package loaded the SDK.
_at_load: tuple[OpLists, OpLists] | None = None


def current() -> tuple[OpLists, OpLists]:
    """The lists that the user's variables name, and those that we declared over them."""
    return _at_load or (OpLists(_read(BF16_OPS_VARIABLE), _read(FP32_OPS_VARIABLE)), OpLists())


@contextmanager
def declared(lists: OpLists) -> Iterator[None]:
    """Declare the lists for the SDK's load in this block. The files go when the process ends."""
    global _at_load
    user_lists, _ = current()
    if lists != OpLists():
        folder = Path(tempfile.mkdtemp(prefix="gaudi-autocast-"))
        atexit.register(_remove, folder, os.getpid())
        for variable, ops in ((BF16_OPS_VARIABLE, lists.bf16), (FP32_OPS_VARIABLE, lists.fp32)):
            if ops is not None:
                file = folder / f"{variable.lower()}.txt"
                file.touch(mode=0o600)
                file.write_bytes("".join(f"{op}\n" for op in ops).encode())
                environment.write({variable: str(file)})
    yield
    _at_load = (user_lists, lists)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def _read(variable: str) -> tuple[str, ...] | None:
    """The list as the SDK reads it: untrimmed lines, and the default for an unreadable file."""
    try:
        content = Path(os.environ[variable]).read_bytes()
    except (KeyError, OSError):
        return None
    return tuple(filter(None, content.decode(errors="replace").split("\n")))
