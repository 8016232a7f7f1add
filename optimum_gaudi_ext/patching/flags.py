"""The Gaudi flags that stand before the program's name, as each of its processes finds them."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from optimum_gaudi_ext.planning.messages import report
from optimum_gaudi_ext.runtime import environment, sdk

# DeepSpeed's launcher takes variables that start with PYTHON to other machines, through a shell.
VARIABLE = "PYTHON_GAUDI_FLAGS"
_UNREAD_VARIABLE = "GAUDI_FLAGS_UNREAD"  # Names a file, which goes once any process reads them.
# They act when it loads, in any program.
_OF_THE_SDK = ("use_habana", "use_lazy_mode", "gaudi_config_name", "gaudi_strict")


def hand_down(flags: Mapping[str, Any] | None) -> None:
    """To this process and those that it starts. `None` turns the patches off."""
    encoded = None if flags is None else quote(json.dumps(flags), safe="")
    environment.write({VARIABLE: encoded})


def are_handed_down() -> bool:
    return VARIABLE in os.environ


def given() -> dict[str, Any]:
    return dict(json.loads(unquote(os.environ.get(VARIABLE, "{}"))))


def forbid_compiling() -> bool:
    flags = given()
    return not flags.get("torch_compile", not flags.get("use_lazy_mode"))


def note_read() -> None:
    """By what will act on them."""
    if unread := os.environ.get(_UNREAD_VARIABLE):
        Path(unread).unlink(missing_ok=True)


@contextmanager
def required_to_be_read(program: str) -> Iterator[None]:
    """Warns if the program ends well, and none of its processes has acted on the flags."""
    if not (flags := given()):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="gaudi-flags-") as folder:
        (unread := Path(folder, "unread")).touch()
        environment.write({_UNREAD_VARIABLE: str(unread)})
        try:
            yield
        except SystemExit as stop:
            if stop.code:
                raise
        unused = [name for name in flags if not (name in _OF_THE_SDK and sdk.is_loaded())]
        if unread.exists() and unused:
            names = ", ".join(f"--{name}" for name in unused)
            notice = f"{names} had no effect: {program} used no trainer and no Accelerator."
            report([notice], flags.get("gaudi_strict", False))
