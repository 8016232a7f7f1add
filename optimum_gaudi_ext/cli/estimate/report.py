"""An estimate as JSON and as text."""

import shlex
from typing import Any

from optimum_gaudi_ext.cli.estimate.cards import GIB
from optimum_gaudi_ext.cli.estimate.estimator import Estimate
from optimum_gaudi_ext.finetune.data.stats import counted

_PARTS = ("weights", "gradients", "optimizer", "activations")


def make_report(estimate: Estimate, advice: list[Estimate]) -> dict[str, Any]:
    memory, card = estimate.memory, estimate.card
    held = (memory.weights, memory.gradients, memory.optimizer)
    parts = dict(zip(_PARTS, (*held, max(memory.peak - sum(held), 0)), strict=True))
    sizes = {"peak": memory.peak, **parts, "margin": memory.margin, "usable": card.usable}
    sizes["largest_activations"] = estimate.step.activations
    return {
        "model": estimate.job.model,
        "card": card.name,
        "cards": estimate.engine.cards,
        "mode": estimate.mode,
        "parameters": estimate.weights.total,
        "trained_parameters": estimate.weights.trained,
        "max_length": estimate.length,
        "per_device_train_batch_size": estimate.rows,
        **{f"{name}_gib": size / GIB for name, size in sizes.items()},
        "fits": estimate.fits,
        "changes": [_change(one, estimate) for one in advice],
        "least_step_seconds": estimate.step.flops * estimate.accumulation / card.flops,
        "notes": list(estimate.notes),
    }


def _change(found: Estimate, given: Estimate) -> dict[str, Any]:
    cards = ["--cards", str(found.engine.cards)] * (found.engine.cards != given.engine.cards)
    return {"flags": [*cards, *found.changes], "peak_gib": found.memory.peak / GIB}


def as_text(report: dict[str, Any]) -> str:
    def line(name: str, remark: str = "") -> str:
        return f"  {name:12} {report[f'{name}_gib']:8.2f} GiB  {remark}".rstrip()

    rows = counted(report["per_device_train_batch_size"], "row")
    most = report["largest_activations_gib"]
    is_close = report["peak_gib"] <= report["usable_gib"]
    lines = [
        f"{report['model']} on {report['cards']} x {report['card']} in {report['mode']} mode, "
        f"with {rows} of {report['max_length']:,} tokens on each card.",
        f"{report['trained_parameters']:,} of {report['parameters']:,} weights train.",
        "",
        *map(line, _PARTS),
        line("peak", "on each card, by a trace; not measured on one"),
        line("margin", f"for what a card holds beyond the trace; activations reach {most:.2f} GiB"),
        line("usable"),
        "",
        "It fits." if report["fits"] else f"It does not fit{' with the margin' * is_close}.",
    ]
    for number, change in enumerate(report["changes"]):
        flags, peak = shlex.join(change["flags"]), change["peak_gib"]
        lines.append(f"{'Or' if number else 'It fits'}, at a peak of {peak:.2f} GiB, with: {flags}")
    if not (report["fits"] or report["changes"]):
        lines.append("No usual change makes it fit. Lower --max_length, or choose a smaller model.")
    lines.append(
        f"A step takes at least {report['least_step_seconds']:.2g} s. That is a bound, from the "
        "card's peak arithmetic, and no forecast."
    )
    return "\n".join([*lines, *(f"Note: {note}" for note in report["notes"])])
