"""Which of a record's columns are learnt from."""

import functools
import re
from collections.abc import Mapping, Sequence

from optimum_gaudi_ext.finetune.data.records import weights
from optimum_gaudi_ext.planning.messages import GaudiError

ROLES = ("text", "prompt", "completion", "messages")
# In this order, where a record has the columns of several.
_KINDS = (("text",), ("prompt", "completion"), ("messages",), ("instruction", "output"))
_OTHER_NAMES = {"messages": ("conversations", "conversation"), "output": ("response",)}
# What a chat may have beside its messages, and the names that each goes by.
_OF_CHAT = {
    "tools": ("tools", "functions"),
    "system": ("system",),
    "variables": ("chat_template_kwargs",),
}
_OF_INSTRUCTION = {"input": ("input",), "context": ("context",), "history": ("history",)}
# Those of a chat that is meant for another kind of training.
_OF_OTHER_TASKS = {
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "sounds": ("audios", "audio"),
    "label": ("label", "kto_tag"),
    "chosen": ("chosen",),
    "history": ("history",),  # Unless it is Alpaca's.
    **{name: (name,) for name in weights.NAMES},
}

Layout = dict[str, str]  # From a role to the name that its column has in the data.


class Columns:
    def __init__(self, **named: str | None) -> None:
        """Takes the name that a flag gave, if any, under each role."""
        given = {role: name for role, name in named.items() if name is not None}
        kinds = [kind for kind in _KINDS if given.keys() & kind]
        if len(kinds) > 1:
            flags = " and ".join(f"--{role}_column" for role in given)
            raise GaudiError(f"{flags} name different kinds of record. Keep those of one kind.")
        self.named = given
        known = {role: (role, *_OTHER_NAMES.get(role, ())) for kind in _KINDS for role in kind}
        known |= {role: (name,) for role, name in given.items()}
        self._kinds = [{role: known[role] for role in kind} for kind in kinds or _KINDS]

    def fit(self, names: Sequence[str]) -> list[dict[str, list[str]]]:
        """The kinds of record that these columns allow, each with its roles' candidates."""
        kinds = [found for kind in self._kinds if (found := _find(kind, names)).keys() == {*kind}]
        if any("instruction" in kind for kind in kinds):  # Alpaca's `text` repeats the others.
            kinds.sort(key=lambda kind: "text" in kind)
        return kinds

    def choose(self, where: str, names: Sequence[str]) -> Layout:
        if not (kinds := self.fit(names)):
            raise self.missing(where, names)
        for role, candidates in kinds[0].items():
            if len(candidates) > 1:
                raise GaudiError(
                    f"{where}: the columns {candidates} could each be the {role}. Rename one."
                )
        return {role: name for role, (name,) in kinds[0].items()}

    def needed(self, where: str, names: Sequence[str]) -> list[str]:
        """For formats that can leave a column unread, such as one of images."""
        layout = self.choose(where, names)
        used = {name for kind in self.fit(names) for role in kind for name in kind[role]}
        used |= {*of_chat(names, layout).values()}
        used |= {*of_instruction(names)}
        others = of_other_tasks(names)
        used |= {others[role] for role in others if role in weights.NAMES or "text" not in layout}
        return [name for name in names if name in used]

    def missing(self, where: str, names: Sequence[str]) -> GaudiError:
        kinds = ((repr(known[0]) for known in kind.values()) for kind in self._kinds)
        wanted = ", or ".join(map(" and ".join, kinds))
        fix = (
            f"Check {' and '.join(f'--{role}_column' for role in self.named)}."
            if self.named
            else "Name yours with --text_column, --prompt_column and --completion_column, or "
            "--messages_column."
        )
        found = [name[:40] for name in names[:20]]
        return GaudiError(f"{where}: a record needs {wanted}, but the columns are {found}. {fix}")


def of_chat(names: Sequence[str], layout: Layout) -> Layout:
    """The further columns of a record that has this layout, should it be a chat."""
    known = _OF_CHAT | (_OF_INSTRUCTION if "instruction" in layout else {})
    return _first_of_each(known, [name for name in names if name not in layout.values()])


def of_other_tasks(names: Sequence[str]) -> Layout:
    return _first_of_each(_OF_OTHER_TASKS, names)


def of_instruction(names: Sequence[str]) -> list[str]:
    """The columns that go with an instruction in Alpaca's and Dolly's records."""
    if not _like("instruction", _by_plain_name(tuple(names))):
        return []
    return list(_first_of_each(_OF_INSTRUCTION, names).values())


def _first_of_each(known: Mapping[str, tuple[str, ...]], names: Sequence[str]) -> Layout:
    return {role: candidates[0] for role, candidates in _find(known, names).items()}


def _find(known: Mapping[str, tuple[str, ...]], names: Sequence[str]) -> dict[str, list[str]]:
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
