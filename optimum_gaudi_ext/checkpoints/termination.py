"""Holds SIGTERM back until the run can save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

EXIT_STATUS = 128 + signal.SIGTERM


class Termination:
    requested = False
    _own: Any = None

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """The user's own handler runs afterwards, since it may end the process."""
        own = self._own = signal.getsignal(signal.SIGTERM)
        in_main_thread = threading.current_thread() is threading.main_thread()
        self.requested = False
        if own in (signal.SIG_IGN, None) or not in_main_thread:  # None: a handler in C.
            yield
            return
        signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            _put_back_own_handler()
            if self.requested and callable(own):
                own(signal.SIGTERM, None)
        if self.requested and not callable(own):  # It came after the last step.
            raise SystemExit(EXIT_STATUS)

    @staticmethod
    def replace_jit_checkpoints(handler: Any) -> None:
        """The Trainer's own answer to SIGTERM would save in the middle of a step."""
        from transformers.trainer_jit_checkpoint import JITCheckpointCallback  # Not in 4.55.

        if stock := handler.pop_callback(JITCheckpointCallback):
            stock.on_train_end(None, None, None)  # Gives the signal's handler back.

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.requested = True


def _put_back_own_handler() -> None:
    holder = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(holder, Termination):
        signal.signal(signal.SIGTERM, holder._own)


# A child, such as a worker of a metric's pool, must end when it is told to.
os.register_at_fork(after_in_child=_put_back_own_handler)
