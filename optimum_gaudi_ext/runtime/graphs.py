"""HPU graphs around a model's forward pass, without changing the model for good.

A graph keeps its first inputs, its outputs and its gradients as buffers, and overwrites them at
each replay. So nothing that the caller holds may be one of those.
"""

import itertools
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.attributes import swapped

_SDK_MAX_GRAPHS = 10  # For training.
# Transformers and the SDK set these during a model's first call.
_NO_SWITCHES = ("_output_capturing_hooks_installed", "names_hook")


class _Forward(torch.nn.Module):
    """What the SDK wraps. It replaces `forward` with no undo, and dislikes `**kwargs`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self._forward = model.forward

    def forward(self, positional: tuple[Any, ...], keywords: dict[str, Any], variant: int) -> Any:
        """The SDK keeps a graph for each `variant`, as for each shape."""
        positional, keywords = _with_new_containers((positional, keywords))
        return self._forward(*positional, **keywords)


class Graphs:
    """The graphs of one model, for training or for inference. Kept, so they are captured once.

    `settings` returns whatever else the forward pass depends on.
    """

    def __init__(
        self,
        flag: str,
        max_graphs: int | None,
        disable_tensor_cache: bool,
        settings: Callable[[], Hashable],
    ) -> None:
        self._flag, self._settings = flag, settings
        self._limit = {} if max_graphs is None else {"max_graphs": max_graphs}
        self._disable_tensor_cache = disable_tensor_cache
        self._wrapped: Any = None
        self._made_for: list[Hashable] = []
        self._captured: set[Hashable] = set()

    @contextmanager
    def for_training(self, model: Any, accumulates: bool, micro_batch: int) -> Iterator[None]:
        from habana_frameworks.torch import hpu

        if self._is_stale(model):
            self._captured = set()
            self._wrapped = hpu.ModuleCacher(**self._limit)(
                _Forward(model),
                allow_unused_input=True,
                have_grad_accumulation=accumulates,
                disable_tensor_cache=self._disable_tensor_cache,
            )
        self._wrapped.set_iteration_count(micro_batch)
        for weight in model.parameters():
            if weight.requires_grad and weight.grad is None:  # Or autograd takes the graph's.
                weight.grad = torch.zeros_like(weight)

        def run(*call: Any) -> Any:
            kind = (_shapes(call), micro_batch == 0)
            has_room = len(self._captured) < self._limit.get("max_graphs", _SDK_MAX_GRAPHS)
            if has_room and kind not in self._captured and torch.is_grad_enabled():
                self._captured.add(kind)
                with _without_a_trace(model):  # A capture runs the model twice.
                    self._wrapped(*_copied(call))
            return self._wrapped(*call)

        with self._in_place_of_forward(model, run):
            yield

    @contextmanager
    def for_inference(self, model: Any) -> Iterator[None]:
        if self._is_stale(model):
            self._wrapped = _graphed(
                _Forward(model),
                disable_tensor_cache=self._disable_tensor_cache,
                max_graphs=self._limit.get("max_graphs"),
            )
        with self._in_place_of_forward(model, self._wrapped):
            yield

    def _is_stale(self, model: torch.nn.Module) -> bool:
        weights: list[Hashable] = [(id(w), w.dtype, w.requires_grad) for w in model.parameters()]
        stale = self._wrapped is None or weights != self._made_for
        self._made_for = weights
        return stale

    @contextmanager
    def _in_place_of_forward(self, model: Any, run: Callable[..., Any]) -> Iterator[None]:
        calls = itertools.count()  # A second call must not overwrite what backward needs.
        stock = model.forward

        def forward(*positional: Any, **keywords: Any) -> Any:
            variant = hash((next(calls), _switches(model), self._settings()))
            try:
                return _copied(run(*_copied(_with_new_containers((positional, keywords))), variant))
            except RuntimeError as error:
                stock(*positional, **keywords)  # If this fails too, the graph is not to blame.
                raise _failed_inside(error, self._flag) from error

        with swapped(model, "forward", forward):
            yield


def replayed(module: torch.nn.Module) -> Callable[..., Any]:
    """For a module whose state is in tensors that it changes in place. A result is overwritten."""
    wrapped = _graphed(module)

    def run(*inputs: Any) -> Any:
        try:
            return wrapped(*_copied(inputs))
        except RuntimeError as error:
            raise _failed_inside(error, "use_hpu_graphs_for_inference") from error

    return run


def _graphed(module: torch.nn.Module, **options: Any) -> Any:
    """The SDK's `forward` refers to the module. Left on it, only the collector would free both."""
    from habana_frameworks.torch import hpu

    return vars(hpu.wrap_in_hpu_graph(module, **options)).pop("forward")


def _failed_inside(error: RuntimeError, flag: str) -> GaudiError:
    return GaudiError(
        f"The model failed inside an HPU graph ({error}). A graph can't hold a model that reads "
        f"from the device or falls back to the CPU. Drop --{flag}."
    )


def _with_new_containers(values: Any) -> Any:
    """A model may add to the mapping that it is given, which the SDK has kept as its input."""

    def plain(value: Any) -> Any:
        return _with_new_containers(dict(value)) if isinstance(value, UserDict) else value

    return _pytree.tree_map(plain, values)


def _copied(values: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, torch.clone, values)


def _shapes(values: Any) -> str:
    return str(_pytree.tree_map_only(torch.Tensor, lambda tensor: str(tensor.shape), values))


def _switches(model: torch.nn.Module) -> Hashable:
    """A replay skips the Python that reads these, such as `training` or an adapter's being off."""
    held = (item for module in model.modules() for item in vars(module).items())
    return tuple(
        value for name, value in held if type(value) in (bool, float) and name not in _NO_SWITCHES
    )


@contextmanager
def _without_a_trace(model: torch.nn.Module) -> Iterator[None]:
    from habana_frameworks.torch import hpu

    random_state, buffers = hpu.get_rng_state(), _copied(list(model.buffers()))
    yield
    hpu.set_rng_state(random_state)
    with torch.no_grad():
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
