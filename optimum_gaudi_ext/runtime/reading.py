"""Gives `torch.load(weights_only=True)` torch's own reader back in lazy mode.

The SDK puts in a reader for pickle protocol 4, in which it saves. That one ignores `safe_globals`,
so it refuses NumPy's state in each checkpoint. We rewrite such a pickle to protocol 2 instead.
The rewriting builds no object, and torch's reader checks all that comes of it.
"""

import functools
import io
import pickle
import pickletools
import struct
import types
from typing import Any

import torch
from torch import _weights_only_unpickler

_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_BYTES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8")


@functools.cache
def use_torchs_reader() -> None:
    """The SDK has no switch for it. It knows torch's reader by the name of its module."""
    sdk_load: Any = torch.serialization._load

    @functools.wraps(sdk_load)
    def load(zip_file: Any, map_location: Any, pickle_module: Any, *rest: Any, **named: Any) -> Any:
        is_safe = pickle_module is _weights_only_unpickler
        if is_safe and (pickled := in_protocol_2(zip_file.get_record("data.pkl"))):
            stream = io.BytesIO(pickled)

            class Unpickler(_weights_only_unpickler.Unpickler):
                def __init__(self, _: Any, **settings: Any) -> None:
                    super().__init__(stream, **settings)

            pickle_module = types.SimpleNamespace(__name__=__name__, Unpickler=Unpickler)
        return sdk_load(zip_file, map_location, pickle_module, *rest, **named)

    torch.serialization._load = load


def in_protocol_2(pickled: bytes) -> bytes | None:
    """None if it has an instruction with no plain equal there, as a set has."""
    if pickled[:2] == (start := pickle.PROTO + b"\x02"):
        return pickled
    written, stream, remembered = [start], io.BytesIO(pickled), 0
    # Texts on top of the stack are held back, since the next instruction may make them a name.
    held: list[str] = []
    texts: dict[int, str] = {}
    for code, argument, position in pickletools.genops(stream):
        value: Any = argument
        if code.name in ("PROTO", "FRAME"):
            continue
        if code.name in _TEXTS or (code.name.endswith("BINGET") and value in texts):
            held.append(value if code.name in _TEXTS else texts[value])
            continue
        if code.name == "MEMOIZE":
            if held:
                texts[remembered] = held[-1]
            else:
                written.append(pickle.LONG_BINPUT + struct.pack("<I", remembered))
            remembered += 1
            continue
        if code.name == "STACK_GLOBAL" and len(held) > 1:
            *held, module, name = held
            instruction = _name(module, name)
        elif code.name in _BYTES:
            instruction = _name("_codecs", "encode") + _text(value.decode("latin1"))
            instruction += _text("latin1") + pickle.TUPLE2 + pickle.REDUCE
        elif code.proto <= 2:
            instruction = pickled[position : stream.tell()]
        else:
            return None
        written += [*map(_text, held), instruction]
        held = []
    return b"".join(written)


def unsafe_names(pickled: bytes) -> list[str]:
    """Torch's public function for this knows only protocol 2."""
    stream = io.BytesIO(in_protocol_2(pickled) or pickle.STOP)
    named = _weights_only_unpickler.get_globals_in_pkl(stream)
    named -= _weights_only_unpickler._get_allowed_globals().keys()
    return sorted(named - _weights_only_unpickler._get_user_allowed_globals().keys())


def _text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
