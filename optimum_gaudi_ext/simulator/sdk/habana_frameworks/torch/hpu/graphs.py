"""HPU graphs. A "replay" here runs the Python again, but keeps the real ones' traps."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils import _pytree

from habana_frameworks.torch import _device
from optimum_gaudi_ext.simulator.counts import read_counts

__all__ = ["ModuleCacher", "wrap_in_hpu_graph"]


def _key(arguments: Any, keywords: Any) -> Hashable:
    leaves, structure = _pytree.tree_flatten((arguments, keywords))
    return str(structure), *(leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves)


def _run_as_graph(forward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    if not _device.LAZY:
        raise RuntimeError("HPU graphs need lazy mode.")
    _device.native.cut_graph()
    reads = read_counts().host_reads
    outputs = forward(*arguments, **keywords)
    if read_counts().host_reads != reads:
        raise RuntimeError("The host read from the device during HPU graph capture.")
    _device.native.cut_graph()
    return outputs


def wrap_in_hpu_graph(
    module: Any,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Any:
    """Replaces `forward` for good. Each replay overwrites the outputs of the one before."""
    original = module.forward
    captured: dict[Hashable, Any] = {}

    @functools.wraps(original)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        key = _key(arguments, keywords)
        if key not in captured and len(captured) == max_graphs:
            return original(*arguments, **keywords)
        outputs = _run_as_graph(original, arguments, keywords)
        kept = captured.setdefault(key, outputs)
        for old, new in zip(_pytree.tree_leaves(kept), _pytree.tree_leaves(outputs), strict=True):
            if torch.is_tensor(old) and old is not new:
                _device.native.host_twin(old.detach()).copy_(_device.native.host_twin(new.detach()))
        return kept

    module.forward, module.clear_cache = forward, captured.clear
    return module


class ModuleCacher:
    def __init__(self, max_graphs: int = 10) -> None:
        self._max_graphs = max_graphs
        self._captured: set[Hashable] = set()
        self._gradient_addresses: dict[torch.Tensor, int] = {}
        self._iteration = 0

    def __call__(
        self,
        model: Any,
        use_lfu: bool = False,
        inplace: bool = True,
        allow_unused_input: bool = False,
        asynchronous: bool = False,
        have_grad_accumulation: bool = False,
        log_frequency: int = 100,
        verbose: bool = False,
        disable_tensor_cache: bool = False,
        dry_run: bool = False,
    ) -> Any:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise AssertionError("Wrap the model in HPU graphs before DistributedDataParallel.")
        parameters = inspect.signature(model.forward).parameters.values()
        if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
            raise AssertionError("HPU graphs can't take a forward with *args.")
        self._model = model if inplace else copy.copy(model)
        self._original, self._accumulates = model.forward, have_grad_accumulation
        self._model.forward, self._model.set_iteration_count = (
            self.forward,
            self.set_iteration_count,
        )
        return self._model

    def set_iteration_count(self, iter_num: int) -> None:
        self._iteration = iter_num

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        key = (_key(args, kwargs), self._accumulates and self._iteration == 0)
        full = key not in self._captured and len(self._captured) == self._max_graphs
        if full or not (self._model.training and torch.is_grad_enabled()):
            return self._original(*args, **kwargs)
        self._captured.add(key)
        self._require_fixed_gradients()
        return _run_as_graph(self._original, args, kwargs)

    def _require_fixed_gradients(self) -> None:
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        for weight in weights:
            if weight not in self._gradient_addresses:
                self._gradient_addresses[weight] = 0
                weight.register_post_accumulate_grad_hook(self._note_gradient)
            address = 0 if weight.grad is None else weight.grad.data_ptr()
            if self._gradient_addresses[weight] not in (0, address):
                raise RuntimeError("A gradient moved between replays. Zero it; don't free it.")

    def _note_gradient(self, weight: Any) -> None:
        self._gradient_addresses[weight] = weight.grad.data_ptr()
