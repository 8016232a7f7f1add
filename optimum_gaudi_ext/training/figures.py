"""The trainer's figures: speeds, token counts, device memory and traces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.training.profiling import Profiling
from optimum_gaudi_ext.training.throughput import Throughput
from optimum_gaudi_ext.training.tokens import TokenCount
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class FiguresMixin(GaudiTrainerBase):
    """Off the HPU, and with none of its flags, it adds no callback and leaves the logs alone."""

    def _set_up_figures(self) -> None:
        on_hpu = self.gaudi_plan.device == "hpu"
        timed = on_hpu or self.args.throughput_warmup_steps or self.args.adjust_throughput
        self._throughput = Throughput(self._wait_for_device) if timed else None
        self._token_count = (
            TokenCount(self, self._throughput)
            if on_hpu or self.args.context_parallel_size > 1
            else None
        )
        self._profiling = Profiling()
        self._evaluation_speeds: dict[str, float] = {}
        traces = self._speed.profiling_steps or self._speed.profiling_steps_eval
        for callback in (self._token_count, self._throughput, traces and self._profiling):
            if callback:
                self.add_callback(callback)

    def _wait_for_device(self) -> None:
        if self.gaudi_plan.device == "hpu":
            card.synchronize()
        elif self.args.device.type != "cpu":
            torch.accelerator.synchronize()

    @contextmanager
    def _training_figures(self) -> Iterator[None]:
        steps = (self._speed.profiling_warmup_steps, self._speed.profiling_steps)
        try:
            with self._profiling.window("train", *steps, self.args):
                yield
        finally:
            if self._token_count:
                self._token_count.resume_stock_count()

    def _count_batch(self, batch: Any) -> None:
        if self._throughput:
            main_input = getattr(self.model, "main_input_name", "input_ids")
            self._throughput.count(
                batch, main_input, self.args.world_size // self.args.context_parallel_size
            )
        if self._token_count:
            self._token_count.count(batch)

    def evaluation_loop(self, *positional: Any, **keywords: Any) -> EvalLoopOutput:
        steps = (self._speed.profiling_warmup_steps_eval, self._speed.profiling_steps_eval)
        if self._throughput:
            self._throughput.begin_evaluation(self.args.throughput_warmup_steps)
        with self._profiling.window("eval", *steps, self.args):
            output = super().evaluation_loop(*positional, **keywords)
        if self._throughput:
            speeds = self._throughput.evaluation_speeds(self.args, output.num_samples or 0)
            prefix = keywords.get("metric_key_prefix", "eval")
            self._evaluation_speeds = {f"{prefix}_{name}": speeds[name] for name in speeds}
        return output

    def predict(self, *positional: Any, **keywords: Any) -> PredictionOutput:
        output = super().predict(*positional, **keywords)
        if output.metrics:
            output.metrics.update(self._evaluation_speeds)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Keys added here, unlike in a callback, reach the history and the returned metrics."""
        final = "train_loss" in logs and "total_flos" in logs  # An evaluation may be named train.
        if self._throughput and (final or "loss" in logs):
            speeds = self._throughput.training_speeds(self.args, self.state)
            logs.update({f"train_{name}" if final else name: speeds[name] for name in speeds})
            if self.gaudi_plan.device == "hpu":
                logs.update(card.device_figures())
        logs.update({name: rate for name, rate in self._evaluation_speeds.items() if name in logs})
        super().log(logs, start_time)
