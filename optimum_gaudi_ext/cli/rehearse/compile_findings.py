"""Judges what `torch.compile` did in one process."""

from collections import defaultdict
from collections.abc import Iterator

from optimum_gaudi_ext.cli.rehearse import causes
from optimum_gaudi_ext.cli.rehearse.record import Break, Finding, Recompilation, Record
from optimum_gaudi_ext.simulator import Counts

# Four lengths of the job's own padding, and a short last batch.
_MOST_SHAPES = 5
_ALWAYS_EXPECTED = ("mode", "wrapper", "shared", "layer_kind")


def find(record: Record, cure_for_shapes: str) -> Iterator[Finding]:
    compiler = record.compiler
    for error, place in compiler.failures.items():
        message = f"This could not be compiled. {error}"
        yield Finding("compile_failure", error, place, message, causes.FAILURE)
    for found in compiler.breaks.values():
        if not found.excuse:
            yield Finding("graph_break", "", found.place, *of_break(found))
    yield from _recompilations(record, cure_for_shapes)
    yield from _never_compiled(record)


def compiled_share(record: Record) -> float | None:
    """Of the steps after the first, which is set-up. Of the whole job, if there are none."""
    counts = [step.counts for step in record.steps]
    first, last = (counts[0], counts[-1]) if len(counts) > 1 else (Counts(), record.counts)
    operators = last.operators - first.operators
    return (last.compiled_operators - first.compiled_operators) / operators if operators else None


def of_break(found: Break) -> tuple[str, str]:
    if found.excuse == "wrapper":
        return "DDP, FSDP, DeepSpeed or the optimizer breaks the graph for itself.", causes.NO_FIX
    what, fix = causes.for_break(found.reason, found.place.inside)
    if found.excuse:
        return f"{what}, in code that another break has cut off.", causes.LATER
    skipped = ", and dynamo leaves a function around it uncompiled" * found.skips
    return f"{what}, so the graph breaks here{skipped}.", fix


def is_expected(record: Record, one: Recompilation) -> bool:
    if one.reached_limit or one.cause != "shape":
        return not one.reached_limit and one.cause in _ALWAYS_EXPECTED
    alike = (other for other in record.compiler.recompilations if other.cause == "shape")
    shapes = 1 + len({other.situation for other in alike if other.in_training == one.in_training})
    if one.in_training:  # One symbolic graph takes them all, but a card still compiles each.
        shapes = max(shapes, *map(len, record.input_shapes.values()), 0)
    seldom_repeat = one.in_training and shapes > max(3, record.batches / 2)
    return record.has_buckets or not (shapes > _MOST_SHAPES or seldom_repeat)


def of_recompilation(record: Record, one: Recompilation, cure: str) -> tuple[str, str]:
    what, fix = causes.RECOMPILATIONS[one.cause]
    if one.cause == "shape":
        fix = f"{causes.FEW_SHAPES} {cure}" if is_expected(record, one) else cure
        fix = causes.NO_FIX if record.has_buckets else fix
    return f"Compiled again for {what}. Dynamo's check that failed: {one.guard}", fix


def _recompilations(record: Record, cure_for_shapes: str) -> Iterator[Finding]:
    groups = defaultdict(list)
    for one in record.compiler.recompilations:
        if not is_expected(record, one):
            groups[one.reached_limit, one.cause, one.place].append(one)
    for (reached_limit, cause, place), (first, *later) in groups.items():
        message, fix = of_recompilation(record, first, cure_for_shapes)
        if reached_limit:
            message = (
                f"Dynamo's recompile limit was reached in step {first.step}. From then on, what "
                f"needs a new graph runs uncompiled. It needed one"
            ) + message.removeprefix("Compiled again")
            if fix == causes.NO_FIX:
                fix = causes.RAISE_THE_LIMIT
        else:
            often = f"{len(later) + 1} times, from" if later else "once, in"
            message = message.replace("again", f"again {often} step {first.step},", 1)
        kind = "recompile_limit" if reached_limit else "recompilation"
        yield Finding(kind, cause, place, message, fix)


def _never_compiled(record: Record) -> Iterator[Finding]:
    compiler = record.compiler
    is_explained = compiler.failures or any(one.reached_limit for one in compiler.recompilations)
    if compiler.asked_at and record.steps and compiled_share(record) == 0 and not is_explained:
        message = "torch.compile is asked for here, but training runs no compiled graph."
        fix = causes.NO_GRAPH if compiler.was_called else causes.NOT_CALLED
        yield Finding("not_compiled", "", compiler.asked_at, message, fix)
