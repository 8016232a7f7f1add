"""Reads the stack: whose line this is, and what the job is busy with."""

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType, TracebackType

from optimum_gaudi_ext.cli.rehearse.record import SourceLine
from optimum_gaudi_ext.cli.rehearse.sources import is_installed_file

# Never the user's own, even if installed from a checkout.
_LIBRARIES = ("accelerate", "deepspeed", "optimum_gaudi_ext", "peft", "transformers", "trl")
# What these do is asked for by the frame above them.
_PLUMBING = ("torch", "habana_frameworks", "optimum_gaudi_ext.simulator", __package__)
# Libraries' functions that log, evaluate or save. Reading from the device is their job.
_INTERRUPTIONS = (
    *("_maybe_log_save_evaluate", "log", "evaluate", "predict"),
    *("save", "save_checkpoint", "save_file", "save_model", "save_pretrained", "save_state"),
)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in(frame: FrameType, packages: tuple[str | None, ...]) -> bool:
    return f"{module_of(frame)}.".startswith(tuple(f"{package}." for package in packages))


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards, as far as the frame that started the job."""
    while frame is not None and module_of(frame) != f"{__package__}.job":
        yield frame
        frame = frame.f_back


def stack() -> list[FrameType]:
    """Innermost first. Another thread, such as autograd's, works for the main one."""
    frames = list(_walk(sys._getframe(1)))
    if not on_main_thread():
        frames += _walk(sys._current_frames().get(threading.main_thread().ident or 0))
    return frames


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class SourceLines:
    def __init__(self, script: str) -> None:
        self._folder = os.getcwd()
        # File name -> how to show it, or None if it is not the user's.
        self._files: dict[str, str | None] = {script: script}

    def users_file(self, frame: FrameType) -> str | None:
        name = frame.f_code.co_filename
        if name not in self._files:
            own = os.path.isfile(name) and not is_installed_file(name)
            own = own and not _is_in(frame, (*_LIBRARIES, *_PLUMBING))
            self._files[name] = name.removeprefix(f"{self._folder}{os.sep}") if own else None
        return self._files[name]

    def of(self, frames: list[FrameType]) -> SourceLine:
        inside = None
        for frame in frames:
            if file := self.users_file(frame):
                return SourceLine(file, frame.f_lineno, inside)
            package = module_of(frame).partition(".")[0]
            is_python = package in sys.stdlib_module_names or frame.f_code.co_filename[:1] == "<"
            if inside is None and not is_python and not _is_in(frame, _PLUMBING):
                inside = f"{module_of(frame)}.{frame.f_code.co_name}, line {frame.f_lineno}"
        return SourceLine(inside=inside)

    def is_interruption(self, frames: list[FrameType]) -> bool:
        return any(
            frame.f_code.co_name in _INTERRUPTIONS and not self.users_file(frame)
            for frame in frames
        )

    def from_job(self, error: BaseException) -> TracebackType | None:
        """The error's traceback without our frames at its top, as Python would print it."""
        entry = error.__traceback__
        while entry is not None and not self.users_file(entry.tb_frame):
            entry = entry.tb_next
        return entry or error.__traceback__
