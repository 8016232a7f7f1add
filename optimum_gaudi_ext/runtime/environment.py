"""Changes to `os.environ` that can be taken back."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# Variable -> (the value before it was held, the value that it was given).
_held: dict[str, tuple[str | None, str | None]] = {}


def write(values: Mapping[str, str | None]) -> None:
    """Set each variable, or unset it for `None`."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_true(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "t", "yes", "y", "on")


@contextmanager
def restored(*names: str) -> Iterator[None]:
    """Put these variables back afterwards, whatever happens."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        write(before)


@contextmanager
def restored_on_failure() -> Iterator[None]:
    """Put the whole environment back if the block raises."""
    before, held_before = dict(os.environ), dict(_held)
    try:
        yield
    except BaseException:
        write({name: before.get(name) for name in {*before, *os.environ}})
        _held.clear()
        _held.update(held_before)
        raise


def hold(values: Mapping[str, str | None]) -> None:
    """Set variables through which flags reach a library, and take back the last call's.

    They outlive the arguments that set them, since they are read when the model or the trainer
    is made, but they never reach the next arguments. A value that the user changed since stays.
    """
    write({name: old for name, (old, ours) in _held.items() if os.environ.get(name) == ours})
    _held.clear()
    _held.update({name: (os.environ.get(name), value) for name, value in values.items()})
    write(values)
