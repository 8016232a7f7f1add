"""Records a job's graph breaks and recompilations, and tells which of them are expected."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from optimum_gaudi_ext.cli.rehearse import causes, dynamo
from optimum_gaudi_ext.cli.rehearse.places import Call, SourceLines, calls_of, is_in, stack
from optimum_gaudi_ext.cli.rehearse.record import Break, Recompilation, Record
from optimum_gaudi_ext.simulator import read_counts

# These compile a few operators for themselves, whatever the job trains in.
_OWN_BUSINESS = ("optimum_gaudi_ext.modeling.self_check", "torch._higher_order_ops")
# Their breaks and first recompilations come with them, and the job can't avoid them.
_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch.optim", "deepspeed")
_PASSED = ("torch", __package__, *sys.stdlib_module_names)  # They work for their caller.


class _Situation(NamedTuple):
    """What a compiled call may need a graph of its own for."""

    has_gradients: bool
    is_training: bool
    inputs: tuple[Any, ...]


def _shapes(value: Any, path: str = "") -> Iterator[Any]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _shapes(item, f"{path}/{key}") if path.count("/") < 4 else ()
    elif hasattr(value, "requires_grad") and hasattr(value, "shape"):
        yield path, tuple(value.shape), value.dtype


def _is_a_wrappers(calls: list[Call]) -> bool:
    inner = (call for call in calls if is_in(call, _WRAPPERS) or not is_in(call, _PASSED))
    return any(is_in(call, _WRAPPERS) for call in [*inner][:1])


class CompileRecorder:
    def __init__(
        self,
        record: Record,
        places: SourceLines,
        around_call: Callable[[Any, Any, Any], AbstractContextManager[None]],
    ) -> None:
        self._steps, self._record = record.steps, record.compiler
        self._places, self._around_call = places, around_call
        self._situation: _Situation | None = None  # Of the compiled call that is running.
        self._is_repeat = False  # Whether the same module or function has been called like this.
        self._seen: set[tuple[int, _Situation]] = set()
        self._calls, self._model_is_cut = 0, False
        self._origins: dict[str, tuple[_Situation, int]] = {}  # Each attempt's, with its call.

    def cannot_follow(self) -> None:
        self._record.is_followed = False

    def compile_asked(self) -> bool:
        calls = stack()
        imported = (call for call in calls if call.function == "<module>")
        if any(is_in(call, _OWN_BUSINESS) for call in calls):
            return False
        if not any(self._places.users_file(call) for call in [*imported][:1]) and any(
            "importlib" in call.file for call in calls
        ):
            return False  # A library's decorator.
        self._record.asked_at = self._record.asked_at or self._places.of(calls)
        return True

    def compiled_call(self, target: Any, args: Any, kwargs: Any) -> Callable[[], None]:
        import torch

        ending = ExitStack()
        if self._situation is None and not dynamo.is_tracing():
            owner = target if inspect.ismethod(target) else getattr(target, "__wrapped__", target)
            owner = getattr(owner, "__self__", owner)
            module = owner if isinstance(owner, torch.nn.Module) else None
            is_training = module is None or module.training
            inputs = tuple(_shapes((args, kwargs)))
            self._situation = _Situation(torch.is_grad_enabled(), is_training, inputs)
            self._is_repeat = (id(owner), self._situation) in self._seen
            self._seen.add((id(owner), self._situation))
            self._calls += 1
            self._record.was_called = True
            ending.callback(self._end_call, read_counts().compiled_graphs)
            ending.enter_context(self._around_call(module, args, kwargs))
        return ending.close

    def _end_call(self, graphs_before: int) -> None:
        self._situation = None
        self._record.graphs += read_counts().compiled_graphs - graphs_before

    def graph_broke(self, reason: str, lines: list[dynamo.TracedLine]) -> None:
        calls = calls_of(lines)
        if self._situation is None or any(is_in(call, (__package__,)) for call in calls):
            return
        all_calls = [*calls, *stack(traced=False)]
        place = self._places.of(all_calls)
        new = Break(place, causes.first_reason(reason), None)
        if _is_a_wrappers(all_calls):
            new.excuse = "wrapper"
        elif self._model_is_cut and not any(map(self._places.users_file, calls)):
            new.excuse = "later"
        # DDP's breaks come before the model, and FSDP's within it.
        self._model_is_cut |= not all(is_in(call, (*_PASSED, *_WRAPPERS)) for call in calls)
        # A break is met again in each function on the way to it.
        found = self._record.breaks.setdefault((place, *calls[:1]), new)
        found.skips |= causes.skips_a_function(reason)

    def attempted(self, attempt: dynamo.Attempt) -> None:
        if self._situation is None:
            return
        error = attempt.error
        is_limit = error is not None and dynamo.is_limit(error)
        if attempt.failed_guards and (attempt.graphs or is_limit):
            self._record.recompilations.append(self._explain(attempt, self._situation, is_limit))
        self._origins[attempt.id] = (self._situation, self._calls)
        if error is None or is_limit:
            return
        lines = dynamo.lines_of(error) or [attempt.function]
        if dynamo.is_break(error):
            self.graph_broke(f"{error}\n{causes.SKIPPED}", lines)
        else:
            # It comes again for each function within, which narrows it down.
            calls, failures = calls_of(lines), self._record.failures
            message = causes.first_error(error)
            if message not in failures or any(map(self._places.users_file, calls)):
                failures[message] = self._places.of([*calls, *stack(traced=False)])

    def _explain(self, attempt: dynamo.Attempt, now: _Situation, is_limit: bool) -> Recompilation:
        """Each earlier graph has a guard that failed. The closest graph's is the cause."""

        def closeness(name: str) -> tuple[bool, ...]:
            then, _ = self._origins.get(name, (None, 0))
            return (then == now, then is not None and then[:2] == now[:2])

        names = sorted(attempt.failed_guards, key=lambda name: -int(name.rpartition("/")[2]))
        name = max(names, key=closeness)
        is_alike, is_same_mode = closeness(name)
        text = attempt.failed_guards[name]
        calls = calls_of(dynamo.lines_of_guard(text))
        cause = causes.of_guard(text)
        is_own_state = cause in causes.STATE and any(map(self._places.users_file, calls[:1]))
        if _is_a_wrappers(calls or calls_of([attempt.function])) and cause not in causes.STATE:
            cause = "wrapper"
        elif is_alike and self._origins[name][1] == self._calls:
            cause = "shared"
        elif is_alike and not self._is_repeat:
            cause = "layer_number" if cause == "number" else "layer_kind"
        elif is_alike:
            cause = "inner_shape" if cause == "shape" else cause
        elif not is_same_mode:
            cause = "mode"
        elif not is_own_state:
            cause = "shape"
        if cause in ("shape", "mode"):  # The batch is the caller's, whichever line met it first.
            calls = []
        elif not calls:
            calls = calls_of([attempt.function])
        return Recompilation(
            step=len(self._steps) + 1,
            place=self._places.of([*calls, *stack(traced=False)]),
            cause=cause,
            guard=causes.guard_in(text),
            situation=hash(now),
            in_training=now.has_gradients,
            reached_limit=is_limit,
        )
