"""The `--profiling_*` windows, as traces that TensorBoard and Perfetto open."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.planning.messages import report


class Profiler(TrainerCallback):
    def __init__(self) -> None:
        self._profiler: Any = None
        self._kind, self._steps_left = "", 0
        self._evaluation_traced = False
        self._notices: list[str] = []

    @contextmanager
    def window(self, kind: str, warm_up: int, steps: int, args: Any) -> Iterator[None]:
        """Trace `steps` steps after `warm_up`. Of evaluations, the first with no trace open."""
        if not steps or self._profiler or (kind == "eval" and self._evaluation_traced):
            yield
            return
        self._evaluation_traced |= kind == "eval"
        # Looked up now, because the SDK replaces both when it loads.
        activities = [torch.profiler.ProfilerActivity.CPU]
        if args.device.type in ("hpu", "cuda"):
            activities.append(getattr(torch.profiler.ProfilerActivity, args.device.type.upper()))
        folder = Path(args.output_dir, "hpu_profile", kind)
        self._kind, self._steps_left = kind, warm_up + steps
        self._profiler = torch.profiler.profile(
            activities=activities,
            schedule=torch.profiler.schedule(wait=0, warmup=warm_up, active=steps, repeat=1),
            on_trace_ready=functools.partial(self._export, folder, args.process_index),
            record_shapes=args.profiling_record_shapes,
            with_stack=args.profiling_with_stack,
        )
        self._profiler.start()
        try:
            yield
            if self._kind == kind and self._profiler and self._steps_left >= steps:
                self._notices += [
                    f"The {kind} loop ended during the profiler's warm-up. Shorten that."
                ]
        finally:
            self._stop(kind)
        notices, self._notices = self._notices, []
        report(notices, args.gaudi_strict)

    def _export(self, folder: Path, rank: int, profiler: Any) -> None:
        try:
            torch.profiler.tensorboard_trace_handler(str(folder), f"rank{rank}")(profiler)
        except Exception as error:  # SDK 1.24.2 raises a TypeError. No trace is worth the run.
            self._notices += [
                f"No trace was written to {folder} ({type(error).__name__}: {error})."
            ]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step("train")

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._step("eval")

    def _step(self, kind: str) -> None:
        if self._profiler and self._kind == kind:
            self._profiler.step()
            self._steps_left -= 1
            if not self._steps_left:
                self._stop(kind)

    def _stop(self, kind: str) -> None:
        if self._profiler and self._kind == kind:
            profiler, self._profiler = self._profiler, None
            profiler.stop()
