"""The state of NumPy's global generator, which each batch asks for and few runs ever move."""

import ctypes
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4  # Its 624 words, and its place among them.


class NumpyState:
    """NumPy copies it word by word, in 40 microseconds. Its bytes tell at once if it has moved."""

    _known: tuple[bytes, Any] | None = None

    def read(self) -> Any:
        found = _twisters_bytes()
        if self._known and self._known[0] == found:
            return self._known[1]
        state: Any = np.random.get_state(legacy=False)
        # A normal draw that is held back can be taken without moving the twister.
        self._known = (found, state) if found and not state["has_gauss"] else None
        return state

    def forget(self) -> None:
        """Call this when the state is set."""
        self._known = None


def _twisters_bytes() -> bytes | None:
    bits: Any = getattr(np.random, "get_bit_generator", object)()  # From NumPy 1.24.
    if type(bits) is not np.random.MT19937:
        return None
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
