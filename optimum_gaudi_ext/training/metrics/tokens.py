"""`--include_num_input_tokens_seen` without the stock read from the device at every micro-batch."""

from typing import Any

import torch
from accelerate.utils import gather
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.training.metrics.throughput import Throughput


class TokenCount(TrainerCallback):
    """Sums on the device, and brings the state up to date whenever someone is about to look."""

    writes_no_files = True

    def __init__(self, args: Any, throughput: Throughput | None) -> None:
        self._args, self._throughput = args, throughput
        self._pending: torch.Tensor | int | None = None
        self._setting: Any = None

    def count(self, tokens: Any, mask: Any, tokenizer: Any, state: Any) -> None:
        """The stock count comes next, and is paused for this micro-batch."""
        setting = self._args.include_num_input_tokens_seen
        if setting in ("no", False):
            return
        count: torch.Tensor | int = tokens.numel()
        pad_token = getattr(tokenizer, "pad_token_id", None)
        if setting == "non_padding" and mask is not None:
            count = mask.sum()
        elif setting == "non_padding" and pad_token is not None:
            count = (tokens != pad_token).sum()
        if isinstance(count, int) and self._args.world_size == 1:
            state.num_input_tokens_seen += count
        else:
            self._pending = count if self._pending is None else self._pending + count
        self._setting, self._args.include_num_input_tokens_seen = setting, "no"

    def resume_stock_count(self, *_: Any, **__: Any) -> None:
        if self._setting is not None:
            self._args.include_num_input_tokens_seen, self._setting = self._setting, None

    on_substep_end = on_pre_optimizer_step = resume_stock_count

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        clock_starts = self._throughput and self._throughput.ends_warm_up()
        if control.should_log or control.should_save or control.should_evaluate or clock_starts:
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._pending is not None:
            pending, self._pending = torch.as_tensor(self._pending, device=args.device), None
            # Added up on the host: hccl sums as fp32, and lazy mode holds integers as int32.
            counts = gather(pending[None]).tolist()
            state.num_input_tokens_seen += sum(counts) // args.context_parallel_size
