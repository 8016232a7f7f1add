"""How a request that can't be met reaches the user."""

import os
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

_LIBRARIES = ("optimum_gaudi_ext", "transformers", "trl", "dataclasses", "functools")


class GaudiError(ValueError):
    """A flag, file or host that can't work as asked. The message gives the cause and the fix."""


class GaudiWarning(UserWarning):
    """The run goes on without something that was asked for."""


def refuse_if_strict(notices: Sequence[str], strict: bool) -> None:
    if strict and notices:
        raise GaudiError("\n".join([*notices, "--gaudi_strict makes this an error."]))


def report(notices: Sequence[str], strict: bool = False) -> None:
    """Warn of each notice, from one process per machine, or raise if `strict`."""
    refuse_if_strict(notices, strict)
    if speaks_for_its_machine():
        for notice in notices:
            warnings.warn(notice, GaudiWarning, stacklevel=_depth_of_user_code())


def in_one_line(error: BaseException) -> str:
    """Another library's error, for a message of ours. Dynamo wraps that of a compiler."""
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {str(cause).strip()}".strip().splitlines()[0]


def speaks_for_its_machine() -> bool:
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", "0"))
    return local_rank in ("0", "-1")


def _depth_of_user_code() -> int:
    depth = 1
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).split(".")[0] in _LIBRARIES:
        depth, frame = depth + 1, frame.f_back
    return depth
