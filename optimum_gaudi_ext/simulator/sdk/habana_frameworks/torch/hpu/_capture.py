"""Records the device's operators, to run them again on the same memory and without the Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from habana_frameworks.torch import _device
from optimum_gaudi_ext.simulator.counts import read_counts


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def overwrite(buffers: Any, values: Any) -> None:
    """Unseen by autograd and by the counts, as the card's own writes are."""
    for buffer, value in zip(tensors_in(buffers), tensors_in(values), strict=True):
        if buffer.device.type == "hpu" and buffer is not value:
            twin = _device.native.host_twin
            twin(buffer.detach()).copy_(twin(value.detach()))


class Graph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: list[tuple[Any, Any, Any]] = []

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """The operators also run, as they do on a card."""
        if not _device.LAZY:
            raise RuntimeError("HPU graphs need lazy mode.")
        _device.native.cut_graph()
        reads = read_counts().host_reads
        with self:
            yield
        if read_counts().host_reads != reads:
            raise RuntimeError("The host read from the device during HPU graph capture.")
        _device.native.cut_graph()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Aliases, since a later operator may change a tensor's shape in place.
        given = _pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        results = func(*args, **(kwargs or {}))
        held = {tensor.untyped_storage()._cdata for tensor in tensors_in(given)}
        made = [t.untyped_storage()._cdata not in held for t in tensors_in(results)]
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        on_device = any(t.device.type == "hpu" for t in tensors_in((given, results)))
        if on_device and (writes or any(made)):
            self._calls.append((func, given, [tensor.detach() for tensor in tensors_in(results)]))
        return results

    def replay(self) -> None:
        _device.native.cut_graph()
        with torch.no_grad(), torch.autocast("hpu", enabled=False):
            for operator, (args, kwargs), buffers in self._calls:
                overwrite(buffers, operator(*args, **kwargs))
        _device.native.cut_graph()
