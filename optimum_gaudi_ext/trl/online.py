"""What the trainers that generate their own completions need on the card."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import stock_model
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training.overriding import defined_by, viewed
from optimum_gaudi_ext.trl import host
from optimum_gaudi_ext.trl.compiled import Compiled

_LEAST_REWARD_STEP = 64  # Another tokenizer counts the text anew, so its lengths spread widely.
_KNOWN = ("optimum_gaudi_ext.", "trl.trainer.", "transformers.")
_SEE_NO_BATCH = {"__init__", "_save_checkpoint"}


class OnlineTrainer(Compiled):
    """A base class for a trainer, before TRL's.

    TRL sorts, scores and measures the completions with many small reads. Here that work is done on
    the host, where the tokens and the rewards are anyway, and the loss's metrics wait for a log.
    """

    _rewards_need_log_probs = False
    __stand_in: Any = None

    @property
    def accelerator(self) -> Any:
        """TRL's code takes its device, and the way to gather, from here."""
        return self.__stand_in or vars(self).get("accelerator")

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        vars(self)["accelerator"] = accelerator

    @contextmanager
    def __standing_in(self, kind: type | None) -> Iterator[Any]:
        before, self.__stand_in = self.__stand_in, kind and kind(vars(self)["accelerator"])
        try:
            yield self.__stand_in
        finally:
            self.__stand_in = before

    def _prepare_inputs(self: Any, batch: Any) -> Any:
        stock = super()._prepare_inputs  # type: ignore[misc]
        if not self.__runs_trls_own():
            return stock(batch)
        module = self.__trls_module
        with (
            self.__standing_in(host.OnTheHost) as on_host,
            swapped(module, "gather", on_host.gather),
            swapped(module, "gather_object", on_host.gather_object),
        ):
            inputs = stock(batch)
        return _moved(inputs, self.args.device)

    def _get_per_token_logps_and_entropies(
        self: Any, model: Any, *positional: Any, **keywords: Any
    ) -> Any:
        stock, device = super()._get_per_token_logps_and_entropies, self.args.device  # type: ignore[misc]
        if not isinstance(self.accelerator, host.OnTheHost):
            return stock(model, *positional, **keywords)
        with self.__standing_in(None):
            given = _moved(dict(enumerate(positional)), device).values()
            scores, *rest = stock(self._for_scoring(model), *given, **_moved(keywords, device))
        return scores.cpu() if self._rewards_need_log_probs else scores, *rest

    def _compute_loss(self: Any, model: Any, inputs: Any) -> Any:
        stock = super()._compute_loss  # type: ignore[misc]
        decides = getattr(self, "use_adaptive_entropy", False)  # By a value that it has read.
        if decides or not self.__runs_trls_own():
            return stock(model, inputs)
        with (
            self.__standing_in(host.ForMetrics),
            swapped(self.__trls_module, "nanmin", host.nanmin),
            swapped(self.__trls_module, "nanmax", host.nanmax),
        ):
            return stock(model, inputs)

    def get_high_entropy_mask(self: Any, *positional: Any, **keywords: Any) -> Any:
        with self.__standing_in(None):
            return super().get_high_entropy_mask(*positional, **keywords)  # type: ignore[misc]

    def log(self: Any, logs: dict[str, float], start_time: float | None = None) -> None:
        lists = (values for of_mode in self._metrics.values() for values in of_mode.values())
        unread = [
            (one, i) for one in lists for i, value in enumerate(one) if torch.is_tensor(value)
        ]
        numbers = torch.stack([one[i].float() for one, i in unread]).tolist() if unread else []
        for (values, index), number in zip(unread, numbers, strict=True):
            values[index] = number
        super().log(logs, start_time)  # type: ignore[misc]

    def __runs_trls_own(self: Any) -> bool:
        """vLLM, a rollout function and a user's override each expect their tensors on the card."""
        if self.args.device.type != "hpu" or self.use_vllm or getattr(self, "rollout_func", None):
            return False
        classes = type(self).__mro__
        trls = next(one for one in classes if one.__module__.startswith("trl.trainer."))
        methods = {name for name, one in vars(trls).items() if callable(one)} - _SEE_NO_BATCH
        own = (one for one in classes if not one.__module__.startswith(_KNOWN))
        return not methods & {*vars(self), *(name for one in own for name in defined_by(one))}

    @property
    def __trls_module(self) -> Any:
        names = (one.__module__ for one in type(self).__mro__)
        return sys.modules[next(name for name in names if name.startswith("trl.trainer."))]

    def _generate(self: Any, prompts: Any) -> Any:
        """TRL cuts and measures the completions by masks, and each outcome would be compiled."""
        args, stock = self.args, super()._generate  # type: ignore[misc]
        if args.shape_buckets and self.pad_to_multiple_of is None:
            self.pad_to_multiple_of = -(-args.max_completion_length // args.shape_buckets)
        # These hand the trainer, or its accelerator, to code that expects the real one.
        if args.device.type != "hpu" or self.use_vllm or getattr(self, "rollout_func", None):
            return stock(prompts)
        if self.generation_config.use_cache is None:  # A trained model's own often says False.
            self.generation_config.use_cache = True
        model = stock_model(self.model)
        generate = model.generate
        with (
            self.__standing_in(host.OnTheHost),
            swapped(model, "generate", lambda *given, **named: generate(*given, **named).cpu()),
        ):
            return stock(prompts)

    def _calculate_rewards(self: Any, *positional: Any, **keywords: Any) -> Any:
        multiple = self.args.shape_buckets and max(self.pad_to_multiple_of or 0, _LEAST_REWARD_STEP)
        tokenizers = [_padding_to(multiple, one) for one in self.reward_processing_classes]
        view = viewed(self, reward_processing_classes=tokenizers)
        with self.__standing_in(None):
            rewards = super(OnlineTrainer, view)._calculate_rewards(*positional, **keywords)  # type: ignore[misc]
        return rewards.cpu() if isinstance(self.accelerator, host.OnTheHost) else rewards


def _padding_to(multiple: int, tokenizer: Any) -> Any:
    """TRL pads a reward model's input to its longest row, and has no setting for it."""
    if not (multiple and (stock := getattr(tokenizer, "set_truncation_and_padding", None))):
        return tokenizer
    duplicate = copy.copy(tokenizer)
    duplicate.set_truncation_and_padding = lambda **given: stock(
        **{**given, "pad_to_multiple_of": multiple}
    )
    return duplicate


def _moved(values: dict[Any, Any], device: torch.device) -> dict[Any, Any]:
    return {name: one.to(device) if torch.is_tensor(one) else one for name, one in values.items()}
