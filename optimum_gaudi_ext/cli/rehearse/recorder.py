"""Follows a job through torch's global hooks and the simulator's events, whatever its loop."""

import linecache
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from optimum_gaudi_ext.cli.rehearse import buckets, dynamo, padding
from optimum_gaudi_ext.cli.rehearse.compiler import CompileRecorder
from optimum_gaudi_ext.cli.rehearse.findings import find
from optimum_gaudi_ext.cli.rehearse.places import (
    SourceLines,
    call_of,
    module_of,
    on_main_thread,
    stack,
)
from optimum_gaudi_ext.cli.rehearse.record import CUDA_DEVICE, HostReads, Record, SourceLine, Step
from optimum_gaudi_ext.simulator import events, operators, read_counts

# Where torch itself turns to `torch.cuda` because the user named that device.
_AMP = {
    "torch.amp.autocast_mode": 'torch.autocast("cuda")',
    "torch.amp.grad_scaler": 'GradScaler("cuda")',
}


class EnoughSteps(BaseException):
    """Not an Exception, so that the job's own handlers let it through."""


class Recorder:
    def __init__(self, record: Record, most_steps: int | None, script: str | None) -> None:
        self.places = SourceLines(script)
        self._record, self._most_steps = record, most_steps
        self._torch: Any = None
        self._function: Any = None  # Stands for the model in a compiled function.
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimized: set[int] = set()  # The ids of the parameters.
        self._hooks: list[Any] = []
        self._trainer: Any = None
        self._outermost: Any = None  # The module whose forward pass is running.
        self._evaluating = self._forward_since_step = False
        self._batch: tuple[int, int] | None = None  # Its padding, and all its tokens.
        self._first_new: dict[str, SourceLine] = {}  # This step's first new operator and graph.

    def torch_loaded(self) -> None:
        import torch
        from torch.nn.modules import module
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._torch, self._function = torch, torch.nn.Module().eval()
        self._hooks = [
            module.register_module_forward_pre_hook(self._before_forward),
            module.register_module_forward_hook(
                self._after_forward, with_kwargs=True, always_call=True
            ),
        ]
        dynamo.follow(CompileRecorder(self._record, self.places, self._compiled_call))
        register_optimizer_step_post_hook(self._after_step)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

    def finish(self) -> None:
        record = self._record
        record.counts, record.mode = read_counts(), events.mode()
        if self._trainer and self._trainer.args.torch_compile and not record.compiler.asked_at:
            record.compiler.asked_at = record.steps[-1].place
        if record.mode == "eager" and record.compiler.asked_at:
            record.mode = "compile"
        record.has_buckets = bool(self._trainer and self._trainer.args.shape_buckets)
        causes = [one.cause for one in record.compiler.recompilations]
        if "shape" in causes or any(finding.kind == "new_graphs" for finding in find(record)):
            self._try_buckets()

    def _try_buckets(self) -> None:
        """What the trial does is no part of the record."""
        record, self._record = self._record, Record()
        shapes = [shapes for shapes in record.input_shapes.values() if len(shapes) > 1]
        of_tokens = all(len(shape) == 2 for each in shapes for shape in each)
        record.buckets_would_help = bool(shapes) and of_tokens and buckets.would_pad(self._trainer)

    @contextmanager
    def _compiled_call(self, module: Any, positional: Any, keywords: Any) -> Iterator[None]:
        """Our hooks see nothing inside it, so it is taken for one forward pass."""
        if module is None:  # A function, which is likely to run the model on its batch.
            batch = next((value for value in positional if isinstance(value, Mapping)), {})
            keywords = {**batch, **keywords}
            if any(map(self._torch.is_tensor, (*positional, *keywords.values()))):
                module = self._function
        outer = self._outermost
        if module is not None and outer is None:
            self._before_forward(module, None)
            self._after_forward(module, positional, keywords, None)  # It may hold a whole step.
            self._outermost = None if module is self._function else module
        try:
            with dynamo.hooks_lifted(self._hooks):
                yield
        finally:
            self._outermost = outer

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
        elif not module.training and self._is_trained(module):  # Not a frozen teacher.
            self._evaluating = True

    def _is_trained(self, module: Any) -> bool:
        weights = map(id, module.parameters())
        return id(module) in self._trained or not self._optimized.isdisjoint(weights)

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
                self._record.batches += 1
                for name, value in (*enumerate(positional), *rest[0].items()):
                    if self._torch.is_tensor(value):
                        shapes = self._record.input_shapes.setdefault(str(name), set())
                        shapes.add(tuple(value.shape))
            if self._batch:
                place = self.places.of(stack())
                self._record.padding[place] += self._batch[0]
                self._record.tokens[place] += self._batch[1]

    def _after_step(self, optimizer: Any, *_: object) -> None:
        # Not earlier: this imports the compiler, which by now the optimizer has done.
        self._torch.compiler.disable(self._end_step)(optimizer)

    def _end_step(self, optimizer: Any) -> None:
        self._optimized.update(id(p) for group in optimizer.param_groups for p in group["params"])
        steps = self._record.steps
        # Several optimizers, or one inside another, may act on one backward pass.
        if self._forward_since_step or not self._trained:
            # A lazy graph is closed far from the operator that made it new.
            graph = self._first_new.get("new_graph")
            compiled_at = graph and self._first_new.get("new_operator", graph)
            steps.append(Step(self.places.of(stack()), read_counts(), compiled_at))
            self._evaluating = self._forward_since_step = False
            self._first_new, self._outermost = {}, None
            self._trainer = buckets.trainer_in()
        if self._most_steps and len(steps) >= self._most_steps:
            raise EnoughSteps

    def device_event(self, kind: events.Event, name: str) -> None:
        if dynamo.is_tracing():  # It computes small constants.
            return
        if kind.endswith("_operator") and operators.falls_back_to_the_cpu(name, events.mode()):
            events.watch(name)
            self._record.cpu_operators[name.removeprefix("aten::"), self.places.of(stack())] += 1
        if self._evaluating or kind in (*self._first_new, "watched_operator"):
            return
        if self.places.is_interruption(calls := stack()):
            return
        if kind in ("new_operator", "new_graph"):
            self._first_new[kind] = self.places.of(calls)
            return
        modules = {call.module for call in calls}
        if "torch._tensor_str" in modules:  # It reads in several ways.
            kind, name = "host_read", "print"
        key = (kind, name.removeprefix("aten::"), self.places.of(calls))
        waits = self._record.waits.setdefault(key, HostReads())
        waits.by_step[len(self._record.steps) + 1] += 1
        waits.in_model |= self._outermost is not None or "torch.autograd" in modules

    def cuda_looked_up(self, name: str, caller: FrameType) -> None:
        if self._torch.compiler.is_dynamo_compiling():
            return
        if name == "amp" and module_of(caller) in _AMP and self._is_asked_for("autocast"):
            call = _AMP[module_of(caller)]
        elif self._is_the_users(name, caller) and not name.endswith("Error"):
            call = f"torch.cuda.{name}"
        else:
            return
        if (place := self.places.of(stack())).inside is None:  # Libraries probe, and take a no.
            self._record.cuda_calls[call, place] += 1

    def _is_the_users(self, name: str, caller: FrameType) -> bool:
        is_own = dynamo.is_tracing() or self.places.users_file(call_of(caller))
        return bool(is_own) and self._is_asked_for(f"cuda.{name}")

    def _is_asked_for(self, word: str) -> bool:
        """While it traces, dynamo looks up names for the job, and also for itself."""
        if not dynamo.is_tracing():
            return True
        place = self.places.of(stack())
        return word in linecache.getline(place.file or "", place.line or 0)

    def cuda_tensor_wanted(self) -> None:
        self._record.cuda_calls[CUDA_DEVICE, self.places.of(stack())] += 1
