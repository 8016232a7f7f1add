"""Speeds without the warm-up steps, and optionally without logging, evaluation and saving."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.planning.messages import report


class _Window:
    """The work done since the clock started."""

    def __init__(self, tokens_seen: int = 0) -> None:
        self.start, self.tokens_seen_before = time.perf_counter(), tokens_seen
        self.steps = self.samples = self.tokens = 0
        self.shapes: Counter[Any] = Counter()  # Of the batches that are not in the next sum yet.
        self.seconds_at_peak = 0.0

    def rate(self, amount: int) -> float:
        return round(amount / (time.perf_counter() - self.start), 3)


class Throughput(TrainerCallback):
    """`wait` blocks until the device is done. It runs only where a flag asks for it."""

    writes_no_files = True

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._training, self._evaluation = _Window(), _Window()
        self._warm_up_left = self._evaluation_warm_up_left = 0
        self._paused_at: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training, self._paused_at = _Window(state.num_input_tokens_seen), None
        self._warm_up_left = args.throughput_warmup_steps
        if self._warm_up_left and self._warm_up_left >= state.max_steps - state.global_step:
            self._warm_up_left = 0
            notice = "--throughput_warmup_steps leaves no step to time, so all count. Lower it."
            report([notice], args.gaudi_strict)

    def count(self, batch: Any, tokens: Any, processes: float, shapes: Any) -> None:
        window = self._training if self._paused_at is None else self._resumed()
        window.samples += round(_rows(batch) * processes)
        if torch.is_tensor(tokens):
            window.tokens += round(tokens.numel() * processes)
        if shapes is not None:
            window.shapes[shapes] += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.steps += 1
        if self._warm_up_left:
            self._warm_up_left -= 1
            if not self._warm_up_left:
                self._wait()
                self._training = _Window(state.num_input_tokens_seen)
        self.on_epoch_end(args, state, control)

    def ends_warm_up(self) -> bool:
        return self._warm_up_left == 1

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        interrupted = control.should_log or control.should_evaluate or control.should_save
        if args.adjust_throughput and interrupted:
            self._wait()
            self._paused_at = time.perf_counter()

    def on_log(self, *_: Any, **__: Any) -> None:
        """Move the clock's start by the time that this interruption has taken."""
        if self._paused_at is not None:
            now = time.perf_counter()
            self._training.start += now - self._paused_at
            self._paused_at = now

    on_evaluate = on_save = on_log

    def _resumed(self) -> _Window:
        self._paused_at = None
        return self._training

    def training_speeds(self, args: Any, state: Any) -> dict[str, float]:
        window = self._training
        if self._warm_up_left or not window.steps:
            return {}
        tokens = window.tokens
        if args.include_num_input_tokens_seen == "non_padding":
            tokens = state.num_input_tokens_seen - window.tokens_seen_before
        amounts = {"samples": window.samples, "steps": window.steps, "tokens": tokens}
        return {f"{name}_per_second": window.rate(n) for name, n in amounts.items() if n}

    def utilization(self, at_peak: Callable[[Any], float]) -> dict[str, float]:
        """Over the same time as the speeds. The clock stands while the batches are counted."""
        window, now = self._training, time.perf_counter()
        if self._warm_up_left or not window.steps:
            return {}
        window.seconds_at_peak += at_peak(window.shapes)
        window.shapes.clear()
        share, counting = window.seconds_at_peak / (now - window.start), time.perf_counter() - now
        window.start += counting
        if self._paused_at is not None:
            self._paused_at += counting
        return {} if math.isnan(share) else {"mfu": float(f"{share:.4g}")}

    def begin_evaluation(self, warm_up_steps: int) -> None:
        self._evaluation, self._evaluation_warm_up_left = _Window(), warm_up_steps

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._evaluation.steps += 1
        if self._evaluation_warm_up_left:
            self._evaluation_warm_up_left -= 1
            if not self._evaluation_warm_up_left:
                self._wait()
                self._evaluation = _Window()

    def evaluation_speeds(self, args: Any, samples: int) -> dict[str, float]:
        """Empty if there was no warm-up, or nothing after it: the stock speeds stand."""
        window, warm_up = self._evaluation, args.throughput_warmup_steps
        if not warm_up or self._evaluation_warm_up_left or not window.steps:
            return {}
        samples -= warm_up * args.eval_batch_size * args.world_size // args.context_parallel_size
        return {
            "samples_per_second": window.rate(samples),
            "steps_per_second": window.rate(window.steps),
        }


def _rows(batch: Any) -> int:
    """A batch may be a list of records, which its trainer turns into tensors."""
    if isinstance(batch, list) and not any(map(torch.is_tensor, batch)):
        return len(batch)
    parts = batch.values() if isinstance(batch, Mapping) else _pytree.tree_leaves(batch)
    return next((len(part) for part in parts if getattr(part, "ndim", 0)), 0)
