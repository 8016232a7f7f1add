"""Judges one process's record: what will be slow or wrong on a card, where, and the fix."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from optimum_gaudi_ext.cli.rehearse import compile_findings, fixes
from optimum_gaudi_ext.cli.rehearse.record import Finding, HostReads, Record, SourceLine

# The first steps make the optimizer's state and close each other's graphs.
WARM_UP_STEPS = 3
ENOUGH_STEPS = 10
# Fewer are explained by a few buckets, a log and a short last batch.
_LEAST_COMPILING_STEPS = 5
_MOST_COMPILING_STEPS = 32
_GROWING_SHARE = 0.2
_HABITUAL_SHARE = 0.75
_MOST_PADDING = 0.5


def find(record: Record) -> Iterator[Finding]:
    yield from compile_findings.find(record, cure_for_shapes(record))
    for check in (_cuda_calls, _off_the_device, _uncut_graphs, _new_graphs, _waits, _padding):
        yield from check(record)
    for operator, place in record.cpu_operators:
        yield Finding(
            "cpu_operator", operator, place, *fixes.for_cpu_operator(operator, place.inside)
        )


def _compiling_steps(record: Record) -> dict[int, SourceLine]:
    numbered = enumerate(record.steps[WARM_UP_STEPS:], WARM_UP_STEPS + 1)
    return {number: step.compiled_at for number, step in numbered if step.compiled_at}


def graphs_keep_growing(record: Record) -> bool | None:
    """None if there were too few steps to tell."""
    compiling, half = _compiling_steps(record), len(record.steps) // 2
    late = sum(number > len(record.steps) - half for number in compiling)
    if len(compiling) >= _LEAST_COMPILING_STEPS and late >= max(_GROWING_SHARE * half, 2):
        return True
    return False if len(record.steps) >= ENOUGH_STEPS else None


def reads_per_step(record: Record, waits: HostReads) -> float:
    """Zero for a read that is made only now and then, as for a log. The first step is set-up."""
    steps = len(record.steps) - 1
    counts = [count for step, count in waits.by_step.items() if 1 < step <= steps + 1]
    habitual = len(counts) >= 2 and (waits.in_model or len(counts) >= _HABITUAL_SHARE * steps)
    return sum(counts) / steps if habitual else 0.0


def _cuda_calls(record: Record) -> Iterator[Finding]:
    # `torch.cuda.amp.autocast()` and its like reach the watched names twice.
    direct = {place for call, place in record.cuda_calls if call == "torch.cuda.amp"}
    for call, place in record.cuda_calls:
        if place not in direct or call == "torch.cuda.amp":
            yield Finding("cuda_call", call, place, *fixes.for_cuda(call))


def _off_the_device(record: Record) -> Iterator[Finding]:
    if record.steps and not record.steps[-1].counts.operators:
        message = "This trains on the CPU: no operator ran on the Gaudi."
        yield Finding("not_on_device", "", record.steps[-1].place, message, fixes.NOT_ON_DEVICE)


def _uncut_graphs(record: Record) -> Iterator[Finding]:
    cuts = [step.counts.graph_cuts for step in record.steps]
    uncut = sum(before == after for before, after in pairwise(cuts))
    if record.mode == "lazy" and uncut >= 2 and record.steps[-1].counts.operators:
        message = (
            f"The lazy graph is not cut in {uncut} of {len(cuts)} steps, so one graph spans "
            "several steps, and the card idles while it is collected."
        )
        yield Finding("uncut_graph", "", record.steps[-1].place, message, fixes.UNCUT_GRAPH)


def _new_graphs(record: Record) -> Iterator[Finding]:
    places, growing = list(_compiling_steps(record).values()), graphs_keep_growing(record)
    if growing or len(places) > _MOST_COMPILING_STEPS:
        message = (
            f"New graphs {'keep coming' if growing else 'come for too long'}: {len(places)} of "
            f"the {len(record.steps) - WARM_UP_STEPS} steps after the warm-up needed one, and a "
            "card compiles each. Shapes or operators first differ here."
        )
        place = max(places, key=places.count)
        yield Finding("new_graphs", "", place, message, _cure_for_new_graphs(record))


def _changing_inputs(record: Record) -> list[str]:
    """A short last batch makes a second shape."""
    return [name for name, shapes in record.input_shapes.items() if len(shapes) > 2]


def cure_for_shapes(record: Record) -> str:
    if record.buckets_would_help:
        return fixes.BUCKETS
    changing = _changing_inputs(record)
    names = (f"argument {int(name) + 1}" if name.isdigit() else name for name in changing)
    return fixes.OWN_PADDING.format(f" ({', '.join(names)})" if changing else "")


def _cure_for_new_graphs(record: Record) -> str:
    cures = [cure_for_shapes(record)] if _changing_inputs(record) else []
    if any(finding.kind == "dynamic_shape" for finding in _waits(record)):
        cures.append(fixes.DYNAMIC_SHAPES)
    return " ".join(cures) or fixes.SAME_OPERATORS


def _waits(record: Record) -> Iterator[Finding]:
    """All the reads of one function of a library have one cause, and are one finding."""
    causes = defaultdict(list)
    for key, waits in record.waits.items():
        if rate := reads_per_step(record, waits):
            place = key[2]
            function = place.inside and replace(place, inside=place.inside.partition(",")[0])
            causes[function or key].append((key, rate))
    for reads in causes.values():
        (kind, operator, place), _ = min(reads, key=lambda read: read[0][0] == "host_read")
        rate = sum(rate for _, rate in reads)
        often = "once a step" if rate == 1 else f"{rate:.3g} times a step"
        explain = fixes.for_host_read if kind == "host_read" else fixes.for_dynamic_shape
        yield Finding(kind, operator, place, *explain(operator, often, place.inside or ""))


def _padding(record: Record) -> Iterator[Finding]:
    for place, tokens in record.tokens.items():
        if record.steps and record.padding[place] > _MOST_PADDING * tokens:
            message = (
                f"{record.padding[place] / tokens:.0%} of the tokens in training batches are "
                "padding, which costs as much as real ones."
            )
            fix = fixes.UNEVEN_ROWS if _changing_inputs(record) else fixes.FIXED_LENGTH
            yield Finding("padding", "", place, message, fix)
