"""Follows torch's compiler. Every private name of it that `rehearse` uses is here.

Its public logs give text but no stack, and its callbacks get only an id, hence the wrappers.
"""

import functools
import importlib.machinery
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

TracedLine = tuple[str, int, str]  # File, line and function. Lists of them start innermost.


class Attempt(NamedTuple):
    """One try to compile one function."""

    id: str
    function: TracedLine
    failed_guards: dict[str, str]  # By the id of the attempt that each of them guards.
    graphs: int
    error: BaseException | None


class Follower(Protocol):
    def compile_asked(self) -> bool:
        """Whether to follow the calls of what is being compiled."""

    def compiled_call(self, target: Any, args: Any, kwargs: Any) -> Callable[[], None]:
        """Returns what to call when it has ended."""

    def graph_broke(self, reason: str, lines: list[TracedLine]) -> None: ...

    def attempted(self, attempt: Attempt) -> None: ...

    def cannot_follow(self) -> None:
        """This torch lacks a name that we need. The job must run all the same."""


@dataclass
class _UnderWay:
    failed_guards: dict[str, str] = field(default_factory=dict)
    broke_at: list[TracedLine] = field(default_factory=list)


_attempts: list[_UnderWay] = []
# Dynamo's code does some of a break's work, such as an f-string's, under the function's first line.
_breaks: dict[CodeType, list[TracedLine]] = {}


def follow(follower: Follower) -> None:
    """The compiler is slow to import, and may not be imported from within `import torch`."""
    if "torch._dynamo" in sys.modules:
        _install(follower)
    else:
        sys.meta_path.insert(0, _AfterImport(follower))


class _AfterImport:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if name != "torch._dynamo":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, sys.modules["torch"].__path__)
        load = spec.loader.exec_module

        def load_and_follow(module: Any) -> None:
            load(module)
            _install(self._follower)

        spec.loader.exec_module = load_and_follow
        return spec


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _install(follower: Follower) -> None:
    dynamo = sys.modules["torch._dynamo"]
    stats = dynamo.utils.counters

    def on_call() -> Callable[[], None]:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name.startswith("<"):  # A comprehension, before Python 3.12.
            frame = frame.f_back
        names = frame.f_locals
        return follower.compiled_call(names["fn"], names["args"], names["kwargs"])

    def optimize(original: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        if not kwargs.get("disable") and follower.compile_asked():
            getattr(context, "enter_exit_hooks", []).append(on_call)  # It has none if turned off.
        return context

    def log_graph_break(original: Any, self: Any, code_options: Any, reason: str, exc: Any) -> None:
        lines = lines_of(exc) or _tracing_lines()
        if _attempts:
            _attempts[-1].broke_at = lines[-1:]
        follower.graph_broke(reason, lines)
        original(self, code_options, reason, exc)

    def recompilation_reasons(original: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        if _attempts:
            _attempts[-1].failed_guards.update(reason.partition(": ")[::2] for reason in reasons)
        return reasons

    def compile_frame(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        before, error = stats["stats"]["unique_graphs"], None
        _attempts.append(_UnderWay())
        try:
            result = original(code, *args, **kwargs)
            if made := getattr(result, "guarded_code", None):
                _breaks[made.code] = _attempts[-1].broke_at
            return result
        except Exception as raised:
            error = raised
            raise
        finally:
            function = (code.co_filename, code.co_firstlineno, code.co_name)
            graphs = stats["stats"]["unique_graphs"] - before
            guards = _attempts.pop().failed_guards
            follower.attempted(Attempt(str(kwargs["compile_id"]), function, guards, graphs, error))

    _wrap(dynamo, "optimize", optimize)
    tracer, convert = dynamo.symbolic_convert.InstructionTranslatorBase, dynamo.convert_frame
    if _parameters(tracer, "log_graph_break") == ["self", "code_options", "reason", "exc"] and (
        "compile_id" in _parameters(convert, "_compile")
        and _parameters(convert, "get_and_maybe_log_recompilation_reasons")
    ):
        _wrap(tracer, "log_graph_break", log_graph_break)
        _wrap(convert, "get_and_maybe_log_recompilation_reasons", recompilation_reasons)
        _wrap(convert, "_compile", compile_frame)
    else:
        follower.cannot_follow()


def _parameters(owner: Any, name: str) -> list[str]:
    return [*inspect.signature(getattr(owner, name)).parameters] if hasattr(owner, name) else []


@functools.cache
def own_name(function: str) -> str:
    """Dynamo makes a new function of what follows a break."""
    return re.sub(r"torch_dynamo_resume_in_(.+)_at_\d+", r"\1", function)


def is_tracing() -> bool:
    return bool(_attempts)


def is_limit(error: BaseException) -> bool:
    return bool(re.search("recompile.?limit", f"{type(error).__name__} {error}"[:80], re.I))


def is_break(error: BaseException) -> bool:
    """Dynamo takes these in its stride, and runs the function as it is."""
    exc = sys.modules["torch._dynamo.exc"]
    return isinstance(error, (exc.Unsupported, exc.UserError))


def lines_of(error: BaseException) -> list[TracedLine]:
    return _lines(getattr(error, "real_stack", None) or [])


def _lines(summaries: Any) -> list[TracedLine]:
    return [(entry.filename, entry.lineno or 0, entry.name) for entry in reversed(summaries)]


def lines_in(text: str) -> list[TracedLine]:
    found = re.findall(r'File "(.+?)", line (\d+), in (\S+)', text)
    return [(file, int(line), function) for file, line, function in reversed(found)]


def lines_of_guard(text: str) -> list[TracedLine]:
    """A guard on a symbol has no stack, only a comment with the end of a file's name."""
    comment = re.search(r"# (\S+\.py):(\d+) in (\S+)", text)
    if (lines := lines_in(text)) or comment is None:
        return lines
    known = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    files = (str(file) for file in known if f"/{file}".endswith(f"/{comment[1]}"))
    return [(next(files, comment[1]), int(comment[2]), comment[3])]


def _tracing_lines() -> list[TracedLine]:
    return _lines(sys.modules["torch._guards"].TracingContext.extract_stack())


def lines_behind(frame: FrameType) -> list[TracedLine]:
    """The source that this frame stands for, if it traces some or runs a graph of it."""
    if frame.f_code.co_name == "compile_frame" and frame.f_globals is globals():
        return _tracing_lines()
    if not frame.f_code.co_filename.startswith("<eval_with_key>"):
        is_made_up = frame.f_lineno == frame.f_code.co_firstlineno
        return _breaks.get(frame.f_code, []) if is_made_up else []
    name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).split(maxsplit=1)[:1]
    nodes = (node for node in frame.f_locals["self"].graph.nodes if [node.name] == name)
    return next((lines_in(node.stack_trace or "") for node in nodes), [])


@contextmanager
def hooks_lifted(handles: list[Any]) -> Iterator[None]:
    """Dynamo would trace global hooks, and so compile other code than it does on a card."""
    tables = [handle.hooks_dict_ref() for handle in handles]
    hooks = [table.pop(handle.id, None) for table, handle in zip(tables, handles, strict=True)]
    try:
        yield
    finally:
        for table, handle, hook in zip(tables, handles, hooks, strict=True):
            if hook is not None:
                table[handle.id] = hook
