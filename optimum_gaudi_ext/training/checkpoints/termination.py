"""Holds SIGTERM back until the run can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

EXIT_STATUS = 128 + signal.SIGTERM


class Termination:
    requested = False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """The user's own handler runs afterwards, since it may end the process."""
        own = signal.getsignal(signal.SIGTERM)
        in_main_thread = threading.current_thread() is threading.main_thread()
        self.requested = False
        if own in (signal.SIG_IGN, None) or not in_main_thread:  # None: a handler in C.
            yield
            return
        signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._note:
                signal.signal(signal.SIGTERM, own)
            if self.requested and callable(own):
                own(signal.SIGTERM, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
