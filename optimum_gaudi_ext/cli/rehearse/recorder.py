"""Follows a job through torch's global hooks and the simulator's events, whatever its loop."""

import warnings
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

from optimum_gaudi_ext.cli.rehearse import buckets, padding
from optimum_gaudi_ext.cli.rehearse.places import SourceLines, module_of, on_main_thread, stack
from optimum_gaudi_ext.cli.rehearse.record import HostReads, Record, SourceLine, Step
from optimum_gaudi_ext.simulator import events, operators, read_counts

# Where torch itself turns to `torch.cuda` because the user named that device.
_AMP = {
    "torch.amp.autocast_mode": 'torch.autocast("cuda")',
    "torch.amp.grad_scaler": 'GradScaler("cuda")',
}
CUDA_DEVICE = 'the device "cuda"'


class EnoughSteps(BaseException):
    """Not an Exception, so that the job's own handlers let it through."""


class Recorder:
    def __init__(self, record: Record, most_steps: int | None, script: str) -> None:
        self.places = SourceLines(script)
        self._record, self._most_steps = record, most_steps
        self._torch: Any = None
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._trainer: Any = None
        self._outermost: Any = None  # The module whose forward pass is running.
        self._evaluating = self._forward_since_step = False
        self._batch: tuple[int, int] | None = None  # Its padding, and all its tokens.
        self._first_new: dict[str, SourceLine] = {}  # This step's first new operator and graph.

    def torch_loaded(self) -> None:
        import torch
        from torch.nn.modules import module
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._torch = torch
        module.register_module_forward_pre_hook(self._before_forward)
        module.register_module_forward_hook(self._after_forward, with_kwargs=True, always_call=True)
        register_optimizer_step_post_hook(self._after_step)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

    def finish(self) -> None:
        self._record.counts, self._record.mode = read_counts(), events.mode()

    def try_buckets(self) -> None:
        """Call it after `finish`. What the trial does is no part of the record."""
        record, self._record = self._record, Record()
        shapes = [shapes for shapes in record.input_shapes.values() if len(shapes) > 1]
        of_tokens = all(len(shape) == 2 for each in shapes for shape in each)
        record.buckets_would_help = bool(shapes) and of_tokens and buckets.would_pad(self._trainer)

    def _before_forward(self, module: Any, _: object) -> None:
        # The main thread only: the autograd thread repeats forward passes for checkpointing.
        if self._torch.compiler.is_compiling() or not on_main_thread():
            return
        if trains := self._torch.is_grad_enabled():
            self._trained[id(module)] = module
        if self._outermost is not None:
            return
        self._outermost, self._batch = module, None
        if trains:
            self._evaluating, self._forward_since_step = False, True
        elif not module.training and id(module) in self._trained:  # Not a frozen teacher.
            self._evaluating = True

    def _after_forward(self, module: Any, positional: Any, *rest: Any) -> None:
        if self._torch.compiler.is_compiling() or not on_main_thread():
            return
        # Torch leaves the keywords out when the forward pass has raised.
        if len(rest) == 2 and self._torch.is_grad_enabled():
            # Inner modules finish first, so the outermost mask wins, and else the first embedding.
            # Some modules have no signature and some tensors no data. The job must not suffer.
            with suppress(AttributeError, RuntimeError, TypeError, ValueError):
                self._batch = (
                    padding.masked(module, positional, rest[0])
                    or (padding.packed(rest[0]) if module is self._outermost else None)
                    or self._batch
                    or padding.embedded(module, positional)
                )
        if module is self._outermost:
            self._outermost = None
            if len(rest) == 2 and self._torch.is_grad_enabled():
                for name, value in (*enumerate(positional), *rest[0].items()):
                    if self._torch.is_tensor(value):
                        shapes = self._record.input_shapes.setdefault(str(name), set())
                        shapes.add(tuple(value.shape))
            if self._batch:
                place = self.places.of(stack())
                self._record.padding[place] += self._batch[0]
                self._record.tokens[place] += self._batch[1]

    def _after_step(self, *_: object) -> None:
        # Not earlier: this imports the compiler, which by now the optimizer has done.
        self._torch.compiler.disable(self._end_step)()

    def _end_step(self) -> None:
        steps = self._record.steps
        # Several optimizers, or one inside another, may act on one backward pass.
        if self._forward_since_step or not self._trained:
            # A lazy graph is closed far from the operator that made it new.
            graph = self._first_new.get("new_graph")
            compiled_at = graph and self._first_new.get("new_operator", graph)
            steps.append(Step(self.places.of(stack()), read_counts(), compiled_at))
            self._evaluating = self._forward_since_step = False
            self._first_new, self._outermost = {}, None
            self._trainer = buckets.trainer_in(stack())
        if self._most_steps and len(steps) >= self._most_steps:
            raise EnoughSteps

    def device_event(self, kind: events.Event, name: str) -> None:
        if kind.endswith("_operator") and operators.falls_back_to_the_cpu(name, events.mode()):
            events.watch(name)
            self._record.cpu_operators[name.removeprefix("aten::"), self.places.of(stack())] += 1
        if self._evaluating or kind in (*self._first_new, "watched_operator"):
            return
        if self.places.is_interruption(frames := stack()):
            return
        if kind in ("new_operator", "new_graph"):
            self._first_new[kind] = self.places.of(frames)
            return
        modules = set(map(module_of, frames))
        if "torch._tensor_str" in modules:  # It reads in several ways.
            kind, name = "host_read", "print"
        key = (kind, name.removeprefix("aten::"), self.places.of(frames))
        waits = self._record.waits.setdefault(key, HostReads())
        waits.by_step[len(self._record.steps) + 1] += 1
        waits.in_model |= self._outermost is not None or "torch.autograd" in modules

    def cuda_looked_up(self, name: str, caller: FrameType) -> None:
        if self._torch.compiler.is_dynamo_compiling():
            return
        if name == "amp" and module_of(caller) in _AMP:
            call = _AMP[module_of(caller)]
        elif self.places.users_file(caller) and not name.endswith("Error"):
            call = f"torch.cuda.{name}"
        else:
            return
        if (place := self.places.of(stack())).inside is None:  # Libraries probe, and take a no.
            self._record.cuda_calls[call, place] += 1

    def cuda_tensor_wanted(self) -> None:
        self._record.cuda_calls[CUDA_DEVICE, self.places.of(stack())] += 1
