"""Reads the stack: whose line this is, and what the job is busy with."""

import functools
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import NamedTuple

from optimum_gaudi_ext.cli.rehearse import dynamo
from optimum_gaudi_ext.cli.rehearse.record import SourceLine

# Never the user's own, even if installed from a checkout.
_LIBRARIES = ("accelerate", "deepspeed", "optimum_gaudi_ext", "peft", "transformers", "trl")
# What these do is asked for by the frame above them.
_PLUMBING = ("torch", "habana_frameworks", "optimum_gaudi_ext.simulator", __package__)
# Libraries' functions that log, evaluate or save. Reading from the device is their job.
_INTERRUPTIONS = (
    *("_maybe_log_save_evaluate", "log", "evaluate", "predict"),
    *("save", "save_checkpoint", "save_file", "save_model", "save_pretrained", "save_state"),
)


class Call(NamedTuple):
    """A frame of the stack, or a line that dynamo has traced."""

    file: str
    line: int
    function: str
    module: str


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def call_of(frame: FrameType) -> Call:
    code = frame.f_code
    return Call(code.co_filename, frame.f_lineno, dynamo.own_name(code.co_name), module_of(frame))


@functools.cache
def _module_in(file: str) -> str:
    named = ((name, getattr(module, "__dict__", {})) for name, module in [*sys.modules.items()])
    return next((name for name, names in named if names.get("__file__") == file), "")


def calls_of(lines: list[dynamo.TracedLine]) -> list[Call]:
    return [Call(file, line, dynamo.own_name(name), _module_in(file)) for file, line, name in lines]


def is_in(call: Call, packages: tuple[str | None, ...]) -> bool:
    return f"{call.module}.".startswith(tuple(f"{package}." for package in packages))


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards, as far as the frame that started the job."""
    while frame is not None and module_of(frame) != f"{__package__}.job":
        yield frame
        frame = frame.f_back


def frames() -> Iterator[FrameType]:
    """Innermost first. Another thread, such as autograd's, works for the main one."""
    yield from _walk(sys._getframe(1))
    if not on_main_thread():
        yield from _walk(sys._current_frames().get(threading.main_thread().ident or 0))


def stack(traced: bool = True) -> list[Call]:
    """With `traced`, a compiled graph is shown as the lines that it was made from."""
    calls = []
    for frame in frames():
        calls += [*calls_of(dynamo.lines_behind(frame) if traced else []), call_of(frame)]
    return calls


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def _installed_folders() -> tuple[Path, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(Path(folder).resolve() for folder in folders)


def _is_installed(name: str | Path) -> bool:
    path = Path(name).resolve()
    return any(map(path.is_relative_to, _installed_folders())) or any(
        part in ("site-packages", "dist-packages") for part in path.parts
    )


class SourceLines:
    def __init__(self, script: str | None) -> None:
        self._folder = os.getcwd()
        # File name -> how to show it, or None if it is not the user's.
        self._files: dict[str, str | None] = {os.path.abspath(script): script} if script else {}

    def users_file(self, call: Call) -> str | None:
        name = call.file
        if name not in self._files:
            own = os.path.isfile(name) and not _is_installed(name)
            own = own and not is_in(call, (*_LIBRARIES, *_PLUMBING))
            self._files[name] = name.removeprefix(f"{self._folder}{os.sep}") if own else None
        return self._files[name]

    def of(self, calls: list[Call]) -> SourceLine:
        inside = None
        for call in calls:
            if file := self.users_file(call):
                return SourceLine(file, call.line, inside)
            is_python = call.module.partition(".")[0] in sys.stdlib_module_names
            if not (inside or is_python or call.file[:1] == "<" or is_in(call, _PLUMBING)):
                inside = f"{call.module}.{call.function}, line {call.line}"
        return SourceLine(inside=inside)

    def is_interruption(self, calls: list[Call]) -> bool:
        return any(call.function in _INTERRUPTIONS and not self.users_file(call) for call in calls)

    def from_job(self, error: BaseException) -> TracebackType | None:
        """The error's traceback without our frames at its top, as Python would print it."""
        entry = error.__traceback__
        while entry is not None and not self.users_file(call_of(entry.tb_frame)):
            entry = entry.tb_next
        return entry or error.__traceback__
