"""Which of a record's columns are learnt from."""

import re
from collections.abc import Sequence

from optimum_gaudi_ext.planning.messages import GaudiError

ROLES = ("text", "prompt", "completion", "messages")
# In this order, where a record has the columns of several.
_KINDS = (("text",), ("prompt", "completion"), ("messages",))
# What a chat may have beside its messages, and the names that each goes by.
_OF_CHAT = {"tools": ("tools", "functions"), "system": ("system",)}
_OF_INSTRUCTION = ("input", "context")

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
        self._kinds = [{role: given.get(role, role) for role in kind} for kind in kinds or _KINDS]

    def fit(self, names: Sequence[str]) -> list[dict[str, list[str]]]:
        """The kinds of record that these columns allow, each with its roles' candidates."""
        kinds = ({role: _like(kind[role], names) for role in kind} for kind in self._kinds)
        return [kind for kind in kinds if all(kind.values())]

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
        self.choose(where, names)
        used = {name for kind in self.fit(names) for role in kind for name in kind[role]}
        used |= {*of_chat(names).values(), *of_instruction(names)}
        return [name for name in names if name in used]

    def missing(self, where: str, names: Sequence[str]) -> GaudiError:
        wanted = ", or ".join(" and ".join(map(repr, kind.values())) for kind in self._kinds)
        fix = (
            f"Check {' and '.join(f'--{role}_column' for role in self.named)}."
            if self.named
            else "Name yours with --text_column, --prompt_column and --completion_column, or "
            "--messages_column."
        )
        found = [name[:40] for name in names[:20]]
        return GaudiError(f"{where}: a record needs {wanted}, but the columns are {found}. {fix}")


def of_chat(names: Sequence[str]) -> Layout:
    found = {
        role: [n for one in known for n in _like(one, names)] for role, known in _OF_CHAT.items()
    }
    return {role: candidates[0] for role, candidates in found.items() if candidates}


def of_instruction(names: Sequence[str]) -> list[str]:
    """The columns that go with an instruction in Alpaca's and Dolly's records."""
    if not _like("instruction", names):
        return []
    return [name for one in _OF_INSTRUCTION for name in _like(one, names)]


def _like(wanted: str, names: Sequence[str]) -> list[str]:
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if _plain(name) == _plain(wanted)]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()
