"""What the trainers that generate their own completions need on the card."""

import copy
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import stock_model
from optimum_gaudi_ext.runtime.attributes import swapped

_LEAST_REWARD_STEP = 64  # Another tokenizer counts the text anew, so its lengths spread widely.


class _OnTheHost:
    """An accelerator whose `device` is the CPU."""

    device = torch.device("cpu")

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: torch.Tensor) -> Any:
        if self.num_processes == 1:
            return values
        return self._accelerator.gather(values.to(self._accelerator.device)).cpu()


class OnlineTrainer:
    """A base class for a trainer, before TRL's."""

    def _generate(self: Any, prompts: Any) -> Any:
        """TRL cuts and measures the completions by masks, and each outcome would be compiled."""
        args, stock = self.args, super()._generate  # type: ignore[misc]
        if args.shape_buckets and self.pad_to_multiple_of is None:
            self.pad_to_multiple_of = -(-args.max_completion_length // args.shape_buckets)
        # These hand the trainer, or its accelerator, to code that expects the real one.
        if args.device.type != "hpu" or self.use_vllm or getattr(self, "rollout_func", None):
            return stock(prompts)
        model = stock_model(self.model)
        generate = model.generate
        with (
            swapped(self, "accelerator", _OnTheHost(self.accelerator)),
            swapped(model, "generate", lambda *given, **named: generate(*given, **named).cpu()),
        ):
            return stock(prompts)

    def _calculate_rewards(self: Any, *positional: Any, **keywords: Any) -> Any:
        multiple = self.args.shape_buckets and max(self.pad_to_multiple_of or 0, _LEAST_REWARD_STEP)
        tokenizers = [_padding_to(multiple, one) for one in self.reward_processing_classes]
        with swapped(self, "reward_processing_classes", tokenizers):
            return super()._calculate_rewards(*positional, **keywords)  # type: ignore[misc]


def _padding_to(multiple: int, tokenizer: Any) -> Any:
    """TRL pads a reward model's input to its longest row, and has no setting for it."""
    if not (multiple and (stock := getattr(tokenizer, "set_truncation_and_padding", None))):
        return tokenizer
    duplicate = copy.copy(tokenizer)
    duplicate.set_truncation_and_padding = lambda **given: stock(
        **{**given, "pad_to_multiple_of": multiple}
    )
    return duplicate
