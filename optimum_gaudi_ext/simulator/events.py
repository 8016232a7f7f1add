"""Lets one listener follow the simulated device as it works. Not public: `rehearse` uses it."""

import sys
from types import FrameType, ModuleType
from typing import Any, Literal, Protocol

from optimum_gaudi_ext.simulator.counts import loaded_device

# A new operator is one with shapes or dtypes that it has not had. A dynamic shape is a host read.
Event = Literal["host_read", "dynamic_shape", "new_operator", "watched_operator", "new_graph"]


class Listener(Protocol):
    def torch_loaded(self) -> None: ...

    def device_event(self, kind: Event, name: str) -> None: ...

    def cuda_looked_up(self, name: str, caller: FrameType) -> None: ...

    def cuda_tensor_wanted(self) -> None: ...


listener: Listener | None = None


def listen(new: Listener) -> None:
    """Call this before the SDK is loaded."""
    global listener
    listener = new
    if "torch" in sys.modules:
        torch_has_loaded()


class _WatchedModule(ModuleType):
    """Sees each look-up in `torch.cuda`, which goes on working as it did."""

    def __getattribute__(self, name: str) -> Any:
        if listener is not None and not name.startswith("_"):
            listener.cuda_looked_up(name, sys._getframe(1))
        return _start_cuda if name == "_lazy_init" else super().__getattribute__(name)


def _start_cuda() -> None:
    """Torch's C++ calls this before it makes the first CUDA tensor."""
    if listener is not None:
        listener.cuda_tensor_wanted()
    vars(sys.modules["torch.cuda"])["_lazy_init"]()


def torch_has_loaded() -> None:
    cuda = sys.modules["torch.cuda"]
    if listener is not None and not isinstance(cuda, _WatchedModule):
        listener.torch_loaded()
        cuda.__class__ = _WatchedModule


def mode() -> Literal["lazy", "eager"] | None:
    """None until the stand-in SDK has loaded."""
    device = loaded_device()
    return None if device is None else "lazy" if device.LAZY else "eager"


def watch(operator: str) -> None:
    """Announce it at each call, and not only when it is new."""
    loaded_device().native.watch(operator)


def uncounted(tensor: Any) -> Any:
    """The tensor's bytes as a CPU tensor, with no host read. The caller keeps the tensor alive."""
    return loaded_device().native.host_twin(tensor) if tensor.device.type == "hpu" else tensor
