"""Gathers a trainer's own metrics, and adds them to its logs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.modeling.flops import Pass
from optimum_gaudi_ext.planning.peaks import PEAK_FLOPS
from optimum_gaudi_ext.planning.speed import SpeedFlags
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.training.metrics.profiling import Profiler
from optimum_gaudi_ext.training.metrics.shapes import ShapeWatch
from optimum_gaudi_ext.training.metrics.throughput import Throughput
from optimum_gaudi_ext.training.metrics.tokens import TokenCount
from optimum_gaudi_ext.training.metrics.utilization import Utilization, shapes_of


class Metrics:
    """Off the HPU, and with none of its flags, it has no callback and leaves the logs alone."""

    def __init__(self, args: Any, flags: SpeedFlags, fills_batches: bool) -> None:
        self._args, self._flags, self._on_hpu = args, flags, args.device.type == "hpu"
        timed = self._on_hpu or args.throughput_warmup_steps or args.adjust_throughput
        self._throughput = Throughput(self._wait_for_device) if timed else None
        counts = self._on_hpu or args.context_parallel_size > 1
        self._tokens = TokenCount(args, self._throughput) if counts else None
        self._shapes = ShapeWatch(args, fills_batches) if self._on_hpu else None
        self._profiler = Profiler()
        self.evaluation_speeds: dict[str, float] = {}
        self._flops_per_token: int | None = None
        self._utilization: Utilization | None = None

    @property
    def callbacks(self) -> list[TrainerCallback]:
        traces = self._flags.profiling_steps or self._flags.profiling_steps_eval
        parts = (self._tokens, self._throughput, self._profiler if traces else None)
        return [part for part in parts if part]

    def _wait_for_device(self) -> None:
        if self._on_hpu:
            card.synchronize()
        elif self._args.device.type != "cpu":
            torch.accelerator.synchronize()

    @contextmanager
    def training(self) -> Iterator[None]:
        steps = (self._flags.profiling_warmup_steps, self._flags.profiling_steps)
        self._flops_per_token = None
        try:
            with self._profiler.window("train", *steps, self._args):
                yield
        finally:
            self._utilization = None
            if self._tokens:
                self._tokens.resume_stock_count()

    def measure_utilization(self, passes: Sequence[Pass], precision: str, is_sharded: bool) -> None:
        """Within `training`, before the model is wrapped. Each micro-batch makes these passes."""
        if self._on_hpu and passes and (peak := PEAK_FLOPS.get((card.name(), precision))):
            cards = self._args.context_parallel_size  # They share a batch.
            self._utilization = Utilization(passes, peak * cards, is_sharded)

    def count(self, batch: Any, model: Any, tokenizer: Any, state: Any, weight: float) -> None:
        """Call this as the step on a micro-batch ends. `weight` is its rows over the mean."""
        values = batch if isinstance(batch, Mapping) else {}
        is_repeat = not weight  # It only keeps an idle rank in step.
        name = getattr(model, "main_input_name", "input_ids")
        if self._shapes and values:
            self._shapes.see(values)
        if self._throughput:
            ranks = self._args.world_size // self._args.context_parallel_size
            tokens = values.get(name) if name == "input_ids" else None
            shapes = shapes_of(values) if self._utilization and not is_repeat else None
            self._throughput.count(batch, tokens, ranks / (weight or 1), shapes)
        if self._tokens and name in values:
            tokens, mask = values[name], values.get("attention_mask")
            if is_repeat:
                tokens, mask = tokens[:0], None
            self._tokens.count(tokens, mask, tokenizer, state)

    def flops(self, stock: Callable[[Any], int], batch: Any, model: Any) -> int:
        """Stock walks twice over the model at each micro-batch. Here it does so after each log."""
        tokens = batch.get(getattr(model, "main_input_name", "input_ids"))
        if not (torch.is_tensor(tokens) and (count := tokens.numel())):
            return stock(batch)
        if self._flops_per_token is None:
            self._flops_per_token = stock(batch) // count
        return self._flops_per_token * count

    def evaluate(self, loop: Callable[[], Any], prefix: str) -> Any:
        steps = (self._flags.profiling_warmup_steps_eval, self._flags.profiling_steps_eval)
        if self._throughput:
            self._throughput.begin_evaluation(self._args.throughput_warmup_steps)
        with self._profiler.window("eval", *steps, self._args):
            output = loop()
        if self._throughput:
            speeds = self._throughput.evaluation_speeds(self._args, output.num_samples or 0)
            self.evaluation_speeds = {f"{prefix}_{name}": speeds[name] for name in speeds}
        return output

    def add_to(self, logs: dict[str, float], state: Any, final: bool) -> None:
        self._flops_per_token = None
        if self._throughput and (final or "loss" in logs):
            speeds = self._throughput.training_speeds(self._args, state)
            if self._utilization:
                speeds |= self._throughput.utilization(self._utilization.seconds_at_peak)
            logs.update({f"train_{name}" if final else name: speeds[name] for name in speeds})
            if self._on_hpu:
                logs.update(card.device_metrics())
        logs.update({name: rate for name, rate in self.evaluation_speeds.items() if name in logs})
