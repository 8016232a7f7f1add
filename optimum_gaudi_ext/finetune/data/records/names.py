"""Finds a column by its name, whatever its case, spaces, hyphens and underscores."""

import functools
import re
from collections.abc import Mapping, Sequence

Roles = dict[str, str]  # From a role to the name that its column has in the data.


def first_of_each(known: Mapping[str, tuple[str, ...]], names: Sequence[str]) -> Roles:
    return {role: candidates[0] for role, candidates in find(known, names).items()}


def find(known: Mapping[str, tuple[str, ...]], names: Sequence[str]) -> dict[str, list[str]]:
    """For each role, the columns that are like the first of its names that any is like."""
    plain = _by_plain_name(tuple(names))
    found = {role: [like for one in known[role] if (like := _like(one, plain))] for role in known}
    return {role: likes[0] for role, likes in found.items() if likes}


def _like(wanted: str, names: Mapping[str, list[str]]) -> list[str]:
    alike = names.get(_plain(wanted), [])
    return [name for name in alike if name == wanted] or list(alike)


@functools.lru_cache(maxsize=4)  # A record's names are asked for each role in turn.
def _by_plain_name(names: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(_plain(name), []).append(name)
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name[:1000]).casefold()
