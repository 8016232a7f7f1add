"""HPU graphs around a model's forward pass, without changing the model for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree

from optimum_gaudi_ext.planning.messages import GaudiError


class _Forward(torch.nn.Module):
    """What the SDK wraps. It replaces `forward` with no undo, and dislikes `**kwargs`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self._forward = model.forward

    def forward(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self._forward(*positional, **keywords)


class Graphs:
    """The graphs of one model, for training or for inference. Kept, so they are captured once."""

    def __init__(self, flag: str, max_graphs: int | None, disable_tensor_cache: bool) -> None:
        self._flag = flag
        self._limit = {} if max_graphs is None else {"max_graphs": max_graphs}
        self._disable_tensor_cache = disable_tensor_cache
        self._wrapped: Any = None
        self._made_for: list[tuple[int, torch.dtype]] = []

    @contextmanager
    def for_training(self, model: Any, accumulates: bool, micro_batch: int) -> Iterator[None]:
        from habana_frameworks.torch import hpu

        if self._is_stale(model):
            self._wrapped = hpu.ModuleCacher(**self._limit)(
                _Forward(model),
                allow_unused_input=True,
                have_grad_accumulation=accumulates,
                disable_tensor_cache=self._disable_tensor_cache,
            )
        self._wrapped.set_iteration_count(micro_batch)
        with self._in_place_of_forward(model, copy_outputs=False):
            yield

    @contextmanager
    def for_inference(self, model: Any) -> Iterator[None]:
        from habana_frameworks.torch import hpu

        if self._is_stale(model):
            self._wrapped = hpu.wrap_in_hpu_graph(
                _Forward(model),
                disable_tensor_cache=self._disable_tensor_cache,
                max_graphs=self._limit.get("max_graphs"),
            )
        # The Trainer keeps each batch's outputs, and the next replay overwrites the graph's own.
        with self._in_place_of_forward(model, copy_outputs=True):
            yield

    def _is_stale(self, model: torch.nn.Module) -> bool:
        weights = [(id(weight), weight.dtype) for weight in model.parameters()]
        stale = self._wrapped is None or weights != self._made_for
        self._made_for = weights
        return stale

    @contextmanager
    def _in_place_of_forward(self, model: Any, copy_outputs: bool) -> Iterator[None]:
        def forward(*positional: Any, **keywords: Any) -> Any:
            try:
                outputs = self._wrapped(positional, keywords)
            except RuntimeError as error:
                raise GaudiError(
                    f"The model failed inside an HPU graph ({error}). A graph can't hold a model "
                    f"that reads from the device or falls back to the CPU. Drop --{self._flag}."
                ) from error
            if copy_outputs:
                return _pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
            return outputs

        own_forward = vars(model).get("forward")  # Accelerate's autocast wrapper, if any.
        model.forward = forward
        try:
            yield
        finally:
            if own_forward is None:
                del model.forward
            else:
                model.forward = own_forward
