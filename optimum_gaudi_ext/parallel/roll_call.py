"""Finds out whether all ranks make a call, where a program may make it on the first alone.

A collective would hang then, so the ranks meet in the process group's store. Each call of the
first rank is a round. It waits a little for the others, closes the round, and tells how it went.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

PATIENCE = 10.0  # In seconds: how long the first rank waits for the others.
_FOR_THE_FIRST = 1800.0  # How long the others wait for it. It may be evaluating.
_IN_DOUBT = 60.0  # The same, if a call that it made alone may have been this one.
_CLOSED, _ALL = 1 << 32, b"all"
_rounds: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # By world: those this rank is past.


@contextmanager
def roll_call(occasion: str) -> Iterator[bool]:
    """Yields whether all are here. If not, the others enter only once the first has left.

    `occasion` tells a rank that is late from one that is early for the first rank's next call.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield True
        return
    world: Any = dist.group.WORLD
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # Its store outlives the ranks.
    c10d: Any = dist.distributed_c10d  # A backend's own group may not know its store.
    store = c10d.PrefixStore(f"gaudi-roll-call/{attempt}", c10d._get_default_store())
    number, name = _rounds.get(world, 0), f"at {occasion}"
    if dist.get_rank():
        together = False
        with suppress(dist.DistError):  # The store has ended with the first rank.
            together, _rounds[world] = _answer(store, number, name.encode())
        yield together
        return
    _rounds[world] = number + 1
    if _all_come(store, number):
        store.set(f"{number}/outcome", _ALL.decode())
        yield True
        return
    try:
        yield False
    finally:
        store.set(f"{number}/outcome", name)


def _all_come(store: Any, number: int) -> bool:
    others = dist.get_world_size() - 1
    # Those that had not come to the last call by now won't be waited for again.
    if not number or store.add(f"{number - 1}/came", 0) == _CLOSED + others:
        _wait(lambda: store.add(f"{number}/came", 0) == others, PATIENCE)
    return bool(store.add(f"{number}/came", _CLOSED) == _CLOSED + others)


def _answer(store: Any, number: int, name: bytes) -> tuple[bool, int]:
    """Whether all have come, and the next round."""
    patience = _FOR_THE_FIRST
    while True:
        came, key = f"{number}/came", f"{number}/outcome"
        if store.check([key]) and store.get(key) != name:
            number, patience = number + 1, _IN_DOUBT
            continue
        in_time = store.add(came, 1) < _CLOSED
        is_closed = _wait(lambda: store.add(came, 0) >= _CLOSED, patience)  # noqa: B023
        if not is_closed and store.add(came, -1) < _CLOSED:
            return False, number
        _wait(lambda: store.check([key]), float("inf"))  # noqa: B023
        outcome, number, patience = store.get(key), number + 1, _IN_DOUBT
        if in_time or outcome == name:
            return outcome == _ALL, number


def _wait(is_true: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not is_true():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.001 + waited / 10, 0.2))
    return True
