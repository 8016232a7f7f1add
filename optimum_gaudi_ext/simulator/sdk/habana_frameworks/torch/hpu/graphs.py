"""HPU graphs. The first call's inputs and outputs become the buffers of every replay."""

import copy
import functools
import gc
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils import _pytree

from habana_frameworks.torch import _device
from habana_frameworks.torch.hpu._capture import Graph, overwrite, tensors_in

__all__ = ["ModuleCacher", "wrap_in_hpu_graph"]


def _key(inputs: Any) -> Hashable:
    """Shapes and plain values count. Dtypes, and the state of the module, do not."""
    leaves, structure = _pytree.tree_flatten(inputs)
    values = (leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves)
    return str(structure), torch.is_autocast_enabled("hpu"), *values


def wrap_in_hpu_graph(
    module: Any,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Any:
    """Replaces `forward` for good, with one that refers back to the module."""
    original = module.forward
    captured: dict[Hashable, tuple[Graph, Any, Any]] = {}

    @functools.wraps(original)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        if (key := _key((arguments, keywords))) in captured:
            graph, inputs, outputs = captured[key]
            overwrite(inputs, (arguments, keywords))
            graph.replay()
        elif len(captured) == max_graphs:
            outputs = original(*arguments, **keywords)
        else:
            with (graph := Graph()).capturing():
                outputs = original(*arguments, **keywords)
            captured[key] = (graph, (arguments, keywords), outputs)
        return outputs

    module.forward, module.clear_cache = forward, captured.clear
    return module


def _make_room() -> None:
    """Before it captures a pass for training, the SDK waits for the card and collects garbage."""
    _device.native.record_host_read()
    gc.collect()


class _TrainingGraphs:
    """The forward and the backward pass of one kind of call."""

    def __init__(
        self, forward: Callable[..., Any], call: Any, weights: list[Any], allow_unused: bool
    ) -> None:
        self.inputs, self._weights = tensors_in(call), weights
        self.forward, self.backward = Graph(), Graph()
        _device.native.record_host_read()
        _make_room()
        with self.forward.capturing():
            self._returned = forward(*call[0], **call[1])
        self.outputs = tensors_in(self._returned)
        differentiable = [output for output in self.outputs if output.requires_grad]
        self.output_gradients = [torch.zeros_like(output) for output in differentiable]
        sources = [*self.inputs, *weights]
        _make_room()
        with self.backward.capturing():
            found = iter(
                torch.autograd.grad(
                    differentiable,
                    [source for source in sources if source.requires_grad],
                    self.output_gradients,
                    allow_unused=allow_unused,
                    materialize_grads=allow_unused,
                )
            )
        self.gradients = [next(found) if source.requires_grad else None for source in sources]

    def __call__(self, call: Any) -> Any:
        outputs = iter(_Replay.apply(self, *tensors_in(call), *self._weights))  # type: ignore[no-untyped-call]
        return _pytree.tree_map_only(torch.Tensor, lambda _: next(outputs), self._returned)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _TrainingGraphs, *sources: torch.Tensor) -> Any:
        ctx.graphs = graphs
        overwrite(graphs.inputs, sources[: len(graphs.inputs)])
        graphs.forward.replay()
        return tuple(output.detach() for output in graphs.outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        graphs = ctx.graphs
        needed = [
            g for g, output in zip(given, graphs.outputs, strict=True) if output.requires_grad
        ]
        overwrite(graphs.output_gradients, needed)
        graphs.backward.replay()
        # Where a weight has no gradient yet, autograd takes this very memory for it.
        return None, *(None if buffer is None else buffer.detach() for buffer in graphs.gradients)


class ModuleCacher:
    def __init__(self, max_graphs: int = 10) -> None:
        self._max_graphs = max_graphs
        self._captured: dict[Hashable, _TrainingGraphs] = {}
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
        self._allow_unused = allow_unused_input
        self._model.forward = self.forward
        self._model.set_iteration_count = self.set_iteration_count
        return self._model

    def set_iteration_count(self, iter_num: int) -> None:
        self._iteration = iter_num

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = (args, kwargs)
        key = (_key(call), self._accumulates and self._iteration == 0)
        full = key not in self._captured and len(self._captured) == self._max_graphs
        if full or not (self._model.training and torch.is_grad_enabled()):
            return self._original(*args, **kwargs)
        if key not in self._captured:
            weights = list(self._model.parameters())
            self._captured[key] = _TrainingGraphs(self._original, call, weights, self._allow_unused)
        return self._captured[key](call)
