"""Keeps the stock evaluation loop from reading from the device, or compiling, for each batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils import _pytree
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.runtime.attributes import swapped

_PADDING = -100  # The stock loop's.


class JoinAtTheEnd(TrainerCallback):
    """A gather function that hands the loop nothing until the last batch, and then everything.

    The loop would join results batch by batch, and each new size is a new graph.
    """

    def __init__(self, gather: Callable[[Any], Any], loader: Any) -> None:
        self._gather, self._loader = gather, loader
        self._kinds: list[list[Any]] = []  # Losses, logits and so on, in the order of the calls.
        self._call = 0

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._call = 0

    def __call__(self, values: Any) -> Any:
        if self._call == len(self._kinds):
            self._kinds.append([])
        batches, self._call = self._kinds[self._call], self._call + 1
        batches.append(self._gather(values))
        if not self._loader.end_of_dataloader:
            return None
        whole = _pytree.tree_map(_joined, *batches)
        batches.clear()
        return whole


def _joined(*parts: Any) -> Any:
    if not torch.is_tensor(parts[0]):
        return parts[0]
    tensors = [torch.atleast_1d(part) for part in parts]
    if tensors[0].dim() > 1:
        width = max(tensor.shape[1] for tensor in tensors)
        for index, tensor in enumerate(tensors):
            if missing := width - tensor.shape[1]:
                filler = tensor.new_full((len(tensor), missing, *tensor.shape[2:]), _PADDING)
                tensors[index] = torch.cat([tensor, filler], dim=1)
    return torch.cat(tensors)


@contextmanager
def joined_at_the_end(
    gather: Any, loader: Any, args: Any, accelerator: Any, handler: Any
) -> Iterator[Any]:
    """Yields the gather function for a loop on the HPU."""
    wants_parts = args.batch_eval_metrics or args.eval_accumulation_steps
    plain = args.eval_do_concat_batches and not args.eval_use_gather_object
    with ExitStack() as stack:
        if accelerator.num_processes == 1:  # To agree on a size with itself, it would read that.
            stack.enter_context(swapped(accelerator, "pad_across_processes", lambda v, **_: v))
        if plain and not wants_parts and hasattr(loader, "end_of_dataloader"):
            handler.add_callback(gather := JoinAtTheEnd(gather, loader))
            stack.callback(handler.remove_callback, gather)
        yield gather
