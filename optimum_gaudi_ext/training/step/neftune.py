"""NEFTune with each record's own length. Stock takes the row's, padding and neighbours included."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.modeling.packing import record_lengths


class Neftune(TrainerCallback):
    writes_no_files = True

    def __init__(self) -> None:
        self._alpha: float | None = None
        self._hooks = ExitStack()
        self._scale: torch.Tensor | None = None
        # One tensor for each shape, since an HPU graph replays from the address that it saw.
        self._scales: dict[torch.Size, torch.Tensor] = {}

    def running(self) -> AbstractContextManager[Any]:
        return self._hooks

    def take_over(self, alpha: float, stock_hook: Any, handler: Any) -> None:
        """Within `running`, once the Trainer has hooked the embeddings."""
        self._hooks.close()  # --auto_find_batch_size begins again.
        self._alpha = alpha
        stock_hook.remove()
        handler.add_callback(self)
        self._hooks.callback(handler.remove_callback, self)
        self._hooks.callback(setattr, self, "_alpha", None)

    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._hooks.enter_context(model.get_input_embeddings().register_forward_hook(self._noisy))

    def measuring(self, wrapped: Any) -> AbstractContextManager[Any]:
        """Around a step. It looks at each call of the model, as a loss may make rows of its own."""
        if self._alpha is None:
            return nullcontext()
        stack = ExitStack()
        stack.enter_context(wrapped.register_forward_pre_hook(self._measure, with_kwargs=True))
        stack.callback(setattr, self, "_scale", None)
        return stack

    def _measure(self, _: Any, positional: Any, batch: Mapping[str, Any]) -> None:
        if (lengths := record_lengths(batch)) is None:
            self._scale = None
            return
        scale = (lengths.shape[1] / lengths.clamp(min=1)).sqrt()
        self._scale = self._scales.setdefault(scale.shape, scale).copy_(scale)

    def _noisy(self, embedding: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
        if not embedding.training:
            return output
        size = self._alpha / (output.shape[1] * output.shape[2]) ** 0.5
        noise = torch.zeros_like(output).uniform_(-size, size)
        if self._scale is not None and self._scale.shape == output.shape[:2]:
            noise = noise * self._scale[..., None].to(noise.dtype)
        return output + noise
