"""The rehearsal's report, as JSON data and as text."""

import linecache
from collections import Counter
from typing import Any

from optimum_gaudi_ext.cli.rehearse import compile_findings, findings
from optimum_gaudi_ext.cli.rehearse.record import Record, SourceLine
from optimum_gaudi_ext.planning.secrets import hide

_ENDINGS = {
    "finished": "The job finished",
    "stopped": "The job was stopped",
    "failed": "The job FAILED",
    "interrupted": "The job was interrupted",
}


def make_report(records: list[Record]) -> dict[str, Any]:
    found: dict[object, dict[str, Any]] = {}
    for record in records:
        for finding in findings.find(record):
            place = finding.place
            entry = {"kind": finding.kind, **_described(place, finding.message, finding.fix)}
            key = (finding.kind, finding.subject, place)
            found.setdefault(key, {**entry, "ranks": []})["ranks"].append(record.rank)
    return {
        "ranks": [_rank_summary(record) for record in records],
        "findings": list(found.values()),
    }


def _described(place: SourceLine, message: str, fix: str) -> dict[str, Any]:
    code = hide(linecache.getline(place.file or "", place.line or 0).strip()) or None
    where = {"file": place.file, "line": place.line, "code": code, "inside": place.inside}
    return {**where, "message": hide(message), "fix": fix}


def _compile_summary(record: Record) -> dict[str, Any]:
    cure = findings.cure_for_shapes(record)
    breaks = [
        {**_described(one.place, *compile_findings.of_break(one)), "expected": bool(one.excuse)}
        for one in record.compiler.breaks.values()
    ]
    recompilations = [
        {
            **_described(one.place, *compile_findings.of_recompilation(record, one, cure)),
            "step": one.step,
            "cause": one.cause,
            "expected": compile_findings.is_expected(record, one),
        }
        for one in record.compiler.recompilations
        if not one.reached_limit
    ]
    return {
        "compiled_graphs": record.compiler.graphs,
        "compiled_operators": record.counts.compiled_operators,
        "compiled_share": compile_findings.compiled_share(record),
        "graph_breaks": breaks if record.compiler.is_followed else None,
        "recompilations": recompilations if record.compiler.is_followed else None,
    }


def _rank_summary(record: Record) -> dict[str, Any]:
    steps, counts = record.steps, record.counts
    reads = steps[-1].counts.host_reads - steps[0].counts.host_reads if steps else 0
    tokens = sum(record.tokens.values())
    return {
        "rank": record.rank,
        "ending": record.ending,
        "mode": record.mode,
        "steps": len(steps),
        "operators": counts.operators,
        "host_reads": counts.host_reads,
        "graph_cuts": counts.graph_cuts,
        "distinct_graphs": counts.distinct_graphs,
        "distinct_graphs_by_step": [step.counts.distinct_graphs for step in steps],
        "graphs_keep_growing": findings.graphs_keep_growing(record),
        "host_reads_per_step": reads / (len(steps) - 1) if len(steps) > 1 else None,
        "padding_share": sum(record.padding.values()) / tokens if tokens else None,
        **_compile_summary(record),
    }


def as_text(report: dict[str, Any]) -> str:
    several = len(report["ranks"]) > 1
    lines = [line for rank in report["ranks"] for line in ("", *_rank_lines(rank, several))]
    for finding in report["findings"]:
        ranks = f" (rank {', '.join(map(str, finding['ranks']))})" if several else ""
        lines += ["", f"{_where(finding)}: {finding['kind']}{ranks}: {finding['message']}"]
        for label, key in (("", "code"), ("Inside: ", "inside"), ("Fix: ", "fix")):
            lines += [f"    {label}{finding[key]}"] if finding[key] else []

    count, steps = len(report["findings"]), min(rank["steps"] for rank in report["ranks"])
    verdict = f"{count or 'No'} finding{'' if count == 1 else 's'}."
    if any(rank["ending"] == "failed" for rank in report["ranks"]):
        verdict += " The job failed, so there may be more."
    elif not steps:
        verdict += " No optimizer took a step, so only CUDA calls were looked for."
    elif steps < findings.ENOUGH_STEPS:
        verdict += f" Some faults show only in {findings.ENOUGH_STEPS} steps or more."
    return "\n".join([*lines, "", verdict])


def _where(entry: dict[str, Any]) -> str:
    return f"{entry['file']}:{entry['line']}" if entry["file"] else "The job"


def _compile_rows(rank: dict[str, Any]) -> list[tuple[str, str]]:
    share = rank["compiled_share"]
    rows = [
        ("Compiled graphs", str(rank["compiled_graphs"])),
        ("Compiled share", f"{share or 0:.0%} of operators"),
    ]
    if rank["graph_breaks"] is None:
        return [*rows, ("Graph breaks", "NOT SEEN, nor are recompilations. Use torch 2.11 or 2.13")]
    for name, key in (("Graph breaks", "graph_breaks"), ("Recompilations", "recompilations")):
        # The others are findings.
        expected = Counter(
            (f" at {_where(one)}" if one["file"] else "", one["message"].partition(". Dynamo")[0])
            for one in rank[key]
            if one["expected"]
        )
        rows.append(
            (name, f"{len(rank[key])}" + f", {expected.total()} expected:" * bool(expected))
        )
        rows += [("", f"{count}{at}: {what.rstrip('.')}") for (at, what), count in expected.items()]
    return rows


def _rank_lines(rank: dict[str, Any], several: bool) -> list[str]:
    steps = rank["steps"]
    title = f"{_ENDINGS[rank['ending']]} after {steps} optimizer step{'' if steps == 1 else 's'}"
    title += f", in {rank['mode']} mode" if rank["mode"] else ""
    title += f", on rank {rank['rank']}." if several else "."
    if not rank["operators"]:
        return [title, "Nothing ran on the simulated Gaudi."]
    growth = {
        True: "still growing",
        False: "no longer growing",
        None: "too few steps to tell if they grow",
    }
    reads, padding = rank["host_reads_per_step"], rank["padding_share"]
    rows = {
        "Distinct graphs": f"{rank['distinct_graphs']:,}, {growth[rank['graphs_keep_growing']]}",
        "Host reads per step": "too few steps"
        if reads is None
        else f"{reads:.3g}, with those of logs, evaluation and saves",
        "Padding": "no mask seen" if padding is None else f"{padding:.0%} of training tokens",
    }
    compiled = _compile_rows(rank) if rank["mode"] == "compile" else []
    return [
        title,
        f"Counted on the simulated Gaudi: {rank['operators']:,} operators, "
        f"{rank['host_reads']:,} host reads, {rank['graph_cuts']:,} graph cuts, "
        f"{rank['distinct_graphs']:,} distinct graphs. These say nothing of speed on a card.",
        *(f"  {name:20} {value}" for name, value in (*compiled, *rows.items())),
    ]
