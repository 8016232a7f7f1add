"""`gaudi-ext run script.py [flags]`."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from optimum_gaudi_ext.planning.inputs import SdkMode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.imports import ModeForEarlyLoad, import_transformers


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="gaudi-ext run",
        description="Run a script so that its own training arguments decide the Gaudi mode and "
        "the autocast lists, whatever it imports first.",
    )
    parser.add_argument("script", help="a Python file")
    parser.add_argument("flags", nargs="*", default=[], help="passed to the script as they are")
    run_script(checked_script(parser.parse_args(argv[:1]).script), argv[1:])


def checked_script(name: str) -> str:
    if not os.path.isfile(name) or not os.access(name, os.R_OK):
        raise GaudiError(f"There is no script that can be read at {name}.")
    return name


def run_script(script: str, flags: list[str]) -> None:
    if mode := mode_in_flags(flags):
        sys.meta_path.insert(0, ModeForEarlyLoad(mode))
    # A script that builds no Gaudi arguments has only autoload to bring it the SDK.
    if os.environ.get("PT_HPU_AUTOLOAD") != "1":
        import_transformers()
    sys.argv = [script, *flags]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def mode_in_flags(flags: list[str]) -> SdkMode | None:
    """The SDK mode that a command line plainly asks for."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("use_lazy_mode", "torch_compile", "torch_compile_backend", "torch_compile_mode"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", nargs="?", const="true")
    given = {
        name: value.lower() not in ("false", "f", "no", "n", "0")
        for name, value in vars(parser.parse_known_args(flags)[0]).items()
        if value is not None
    }
    lazy = given.pop("use_lazy_mode", None)
    if lazy is False or any(given.values()):
        return "eager"
    return "lazy" if lazy else None
