"""Keeps the plan true where only a call shows that a replacement must leave it to stock code."""

import logging
from dataclasses import replace

from optimum_gaudi_ext.modeling.shared_work import while_tracing
from optimum_gaudi_ext.planning.messages import speaks_for_its_machine
from optimum_gaudi_ext.planning.plan import Plan

_LOG = logging.getLogger("optimum_gaudi_ext")
_NOWHERE, _IN_PART = "stands down: ", "applied, but stands down where "
_calls: dict[str, dict[str | None, None]] = {}  # By replacement, each obstacle, or None if it ran.


@while_tracing
def runs(name: str, obstacle: str | None) -> bool:
    """A replacement asks this at each call on the HPU, with what is in its way."""
    _calls.setdefault(name, {})[obstacle] = None
    return obstacle is None


def forget_calls() -> None:
    _calls.clear()


def as_it_ran(plan: Plan) -> Plan:
    """The plan, revised for the calls so far. Logs each change."""
    for name, obstacles in _calls.items():
        if why := ", and where ".join(filter(None, obstacles)):
            before, plan = plan, with_obstacle(plan, name, why, in_part=None in obstacles)
            if plan is not before and speaks_for_its_machine():
                _LOG.warning("%s is not used where %s.", name, why)
    return plan


def with_obstacle(plan: Plan, name: str, why: str | None, in_part: bool = False) -> Plan:
    """Revises the entry of a replacement that was applied. The same plan, if nothing changes."""
    for place, (known, applied, reason) in enumerate(plan.replacements):
        is_revised = known == name and reason.startswith((_NOWHERE, _IN_PART))
        if is_revised or (known == name and applied and why):
            said = (_IN_PART if in_part else _NOWHERE) + why if why else "applied"
            if said != reason:
                entries = list(plan.replacements)
                entries[place] = (name, in_part or not why, said)
                return replace(plan, replacements=tuple(entries))
    return plan
