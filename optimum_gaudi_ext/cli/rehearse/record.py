"""What one process saw during a rehearsal, as plain data."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from optimum_gaudi_ext.simulator import Counts

CUDA_DEVICE = 'the device "cuda"'  # Among a record's CUDA calls.


@dataclass(frozen=True)
class SourceLine:
    """The innermost line of the user's own code, and of a library that it called, if any."""

    file: str | None = None
    line: int | None = None
    inside: str | None = None


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str  # With the kind and the place, it tells one finding from another.
    place: SourceLine
    message: str
    fix: str


@dataclass
class HostReads:
    """The host reads of one place, apart from those at logs, in evaluation and in saves."""

    by_step: Counter[int] = field(default_factory=Counter)
    in_model: bool = False  # During a training forward or backward pass.


@dataclass
class Step:
    """From the end of one optimizer step to the end of the next."""

    place: SourceLine
    counts: Counts  # The totals at its end.
    # Where it first did something new, if it needed a new graph for training.
    compiled_at: SourceLine | None


@dataclass
class Break:
    place: SourceLine
    reason: str  # In dynamo's words.
    # "wrapper" is DDP's or its like. "later" is a library's, in code that a break has cut off.
    excuse: Literal["wrapper", "later"] | None
    skips: bool = False  # Whether dynamo gave up a function around it.


@dataclass(frozen=True)
class Recompilation:
    step: int
    place: SourceLine
    cause: str  # A key of `causes.RECOMPILATIONS`.
    guard: str
    situation: int  # The same for calls with the same shapes and mode.
    in_training: bool
    reached_limit: bool  # Then it was needed, but not done.


@dataclass
class Compiler:
    """What `torch.compile` did. Our check of the kernels is left out."""

    asked_at: SourceLine | None = None
    is_followed: bool = True
    was_called: bool = False
    graphs: int = 0
    breaks: dict[object, Break] = field(default_factory=dict)
    recompilations: list[Recompilation] = field(default_factory=list)
    failures: dict[str, SourceLine] = field(default_factory=dict)  # By their message.


@dataclass
class Record:
    rank: int = 0
    mode: str | None = None
    # "refused" is a mistake in flags or files, before any step.
    ending: Literal["finished", "stopped", "failed", "refused", "interrupted"] = "interrupted"
    status: int | str | None = 0
    counts: Counts = field(default_factory=Counts)
    steps: list[Step] = field(default_factory=list)
    # By kind of event, operator and place.
    waits: dict[tuple[str, str, SourceLine], HostReads] = field(default_factory=dict)
    cuda_calls: Counter[tuple[str, SourceLine]] = field(default_factory=Counter)
    cpu_operators: Counter[tuple[str, SourceLine]] = field(default_factory=Counter)
    # Of the tensors that the model was called with in training, by their name or position.
    input_shapes: dict[str, set[tuple[int, ...]]] = field(default_factory=dict)
    batches: int = 0
    has_buckets: bool = False
    buckets_would_help: bool = False
    compiler: Compiler = field(default_factory=Compiler)
    # Of training batches, by the place that ran the model.
    tokens: Counter[SourceLine] = field(default_factory=Counter)
    padding: Counter[SourceLine] = field(default_factory=Counter)
