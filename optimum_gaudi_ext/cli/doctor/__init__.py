"""`gaudi-ext doctor [--json] [training flags]`. This process imports neither torch nor the SDK."""

import json
import math
import sys
import textwrap
from dataclasses import asdict
from typing import Any

from optimum_gaudi_ext.cli.doctor import checks
from optimum_gaudi_ext.cli.doctor.import_check import ImportCheck, check_imports, hidden
from optimum_gaudi_ext.cli.doctor.machine import Machine, read_machine
from optimum_gaudi_ext.cli.flags import Parser
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import plan_from_data
from optimum_gaudi_ext.planning.secrets import without_secrets


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="gaudi-ext doctor",
        usage="%(prog)s [--json] [--kernels] [--timeout SECONDS] [train] [training flags]",
        description="Print this host's facts, the plan that the flags would give, and each problem "
        "with its fix. It takes a card only for --kernels. The exit status is 1 if it finds a "
        "problem.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--kernels", action="store_true", help="compare each fused kernel with the stock code"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long to wait for the imports, and for hl-smi (default: 120)",
    )
    options, flags = parser.parse_known_args(argv)
    if not 0 < options.timeout < math.inf:
        raise GaudiError(f"--timeout must be above 0 seconds, not {options.timeout}.")

    check = check_imports(flags, options.timeout, options.kernels)
    if check.bad_flag:
        raise GaudiError(f"{check.bad_flag}.")
    report = hidden(without_secrets(_report(read_machine(options.timeout), check)), flags)
    plan = hidden(check.plan, flags)
    text = json.dumps(report, indent=2) if options.json else _as_text(report, plan)
    # A variable may hold bytes that are no text.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if report["problems"]:
        sys.exit(1)


def _report(machine: Machine, check: ImportCheck) -> dict[str, Any]:
    return {
        "host": {**asdict(machine), "sdk_cards": check.cards},
        "plan": check.plan
        and {
            name: {"value": check.plan[name], "reason": reason}
            for name, reason in check.plan["reasons"]
        },
        "kernels": {name: {"usable": usable, "reason": why} for name, usable, why in check.kernels},
        "problems": [asdict(problem) for problem in checks.problems(machine, check)],
        "notes": list(checks.notes(machine, check)),
    }


def _as_text(report: dict[str, Any], plan: dict[str, Any] | None) -> str:
    host, problems = report["host"], report["problems"]
    kernels = {
        name: f"{'yes' if kernel['usable'] else 'no':3}  {kernel['reason']}"
        for name, kernel in report["kernels"].items()
    }
    parts = [
        _table("Host", _host_rows(host)),
        _table("Versions", {name: version or "-" for name, version in host["versions"].items()}),
        _table("Variables", host["variables"] or {"none of the SDK's is set": ""}),
        str(plan_from_data(plan)) if plan else "Gaudi plan\n  none, for the problems below",
        *([_table("Kernels", kernels)] if kernels else []),
        *(f"Note: {note}" for note in report["notes"]),
    ]
    for problem in problems:
        message = textwrap.indent(problem["message"], "  ").lstrip()
        parts.append(f"Problem ({problem['kind']}): {message}\n  Fix: {problem['fix']}")
    count = len(problems)
    return "\n\n".join([*parts, f"{count or 'No'} problem{'' if count == 1 else 's'} found."])


def _host_rows(host: dict[str, Any]) -> dict[str, str]:
    sdk = host["sdk_version"] or ("installed" if host["sdk_installed"] else "not installed")
    if host["sdk_needs_torch"]:
        sdk += f", built for torch {host['sdk_needs_torch']}"
    counts = {
        "on the PCI bus": host["pci_cards"],
        "listed by hl-smi": None if host["cards"] is None else len(host["cards"]),
        "seen by the SDK": host["sdk_cards"],
    }
    entries = {
        "system": host["system"] + (", in a container" if host["in_container"] else ""),
        "python": f"{host['python']} ({host['executable']})",
        "SDK": sdk,
        "driver": host["driver_version"] or "none found",
        "device files": " ".join(host["device_files"]) or "none",
        "cards": ", ".join(f"{n} {where}" for where, n in counts.items() if n is not None),
    }
    for card in host["cards"] or ():
        entries[f"card {card['index']}"] = (
            "{name}, module {module_id}, {memory_used} in use".format(**card)
        )
    return entries


def _table(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries))
    return "\n".join([title, *(f"  {k:{width}}  {value}".rstrip() for k, value in entries.items())])
