"""Which of a record's columns are learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass

from optimum_gaudi_ext.finetune.data.records import weights
from optimum_gaudi_ext.finetune.data.records.layout import Layout
from optimum_gaudi_ext.finetune.data.records.names import Roles, find, first_of_each
from optimum_gaudi_ext.finetune.data.records.registry import LAYOUTS
from optimum_gaudi_ext.finetune.data.records.standard import TEXT
from optimum_gaudi_ext.planning.messages import GaudiError

ROLES = ("text", "prompt", "completion", "messages")  # Those that a flag can name.
# What a chat may have beside its messages, and the names that each goes by.
_OF_CHAT = {
    "tools": ("tools", "functions"),
    "system": ("system",),
    "variables": ("chat_template_kwargs",),
}
# Those of a chat that is meant for another kind of training.
_OF_OTHER_TASKS = {
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "sounds": ("audios", "audio"),
    "label": ("label", "kto_tag"),
    "chosen": ("chosen",),
    "history": ("history",),  # Unless the layout reads it.
    **{name: (name,) for name in weights.NAMES},
}


@dataclass(frozen=True)
class Choice:
    """What each column is for, in the records that have these columns."""

    layout: Layout
    needed: Roles
    optional: Roles
    of_chat: Roles  # Should the record be a chat.
    of_other_tasks: Roles


class Columns:
    def __init__(self, **named: str | None) -> None:
        """Takes the name that a flag gave, if any, under each role."""
        self.named = given = {role: name for role, name in named.items() if name is not None}
        flagged = {next(one for one in LAYOUTS if role in one.columns) for role in given}
        if len(flagged) > 1:
            flags = " and ".join(f"--{role}_column" for role in given)
            raise GaudiError(f"{flags} name different kinds of record. Keep those of one kind.")
        renamed = {role: (name,) for role, name in given.items()}
        self._wanted = {one: one.spellings(one.columns) | renamed for one in flagged or LAYOUTS}

    def fit(self, names: Sequence[str]) -> list[dict[str, list[str]]]:
        """For each layout that these columns allow, the best first, its roles' candidates."""
        return [candidates for _, candidates in self._fitting(names)]

    def _fitting(self, names: Sequence[str]) -> list[tuple[Layout, dict[str, list[str]]]]:
        found = ((layout, find(wanted, names)) for layout, wanted in self._wanted.items())
        fitting = [(layout, roles) for layout, roles in found if len(roles) == len(layout.columns)]
        if any(layout.repeated_in_text for layout, _ in fitting):
            fitting.sort(key=lambda one: one[0] is TEXT)
        return fitting

    def choose(self, where: str, names: Sequence[str]) -> Choice:
        if not (fitting := self._fitting(names)):
            raise self.missing(where, names)
        layout, roles = fitting[0]
        for role, candidates in roles.items():
            if len(candidates) > 1:
                raise GaudiError(
                    f"{where}: the columns {candidates} could each be the {role}. Rename one."
                )
        needed = {role: name for role, (name,) in roles.items()}
        rest = [name for name in names if name not in needed.values()]
        optional = first_of_each(layout.spellings(layout.optional), rest)
        rest = [name for name in rest if name not in optional.values()]
        further = (first_of_each(known, rest) for known in (_OF_CHAT, _OF_OTHER_TASKS))
        return Choice(layout, needed, optional, *further)

    def needed(self, where: str, names: Sequence[str]) -> list[str]:
        """For formats that can leave a column unread, such as one of images."""
        choice = self.choose(where, names)
        used = {name for roles in self.fit(names) for role in roles for name in roles[role]}
        used |= {*choice.of_chat.values(), *choice.optional.values()}
        for layout in LAYOUTS:  # A flag may have chosen a part of its prompt, which is refused.
            if find(layout.spellings(layout.columns[:1]), names):
                used |= {*first_of_each(layout.spellings(layout.optional), names).values()}
        others, is_text = choice.of_other_tasks, choice.layout is TEXT
        used |= {others[role] for role in others if role in weights.NAMES or not is_text}
        return [name for name in names if name in used]

    def missing(self, where: str, names: Sequence[str]) -> GaudiError:
        kinds = ((repr(known[0]) for known in kind.values()) for kind in self._wanted.values())
        wanted = ", or ".join(map(" and ".join, kinds))
        fix = (
            f"Check {' and '.join(f'--{role}_column' for role in self.named)}."
            if self.named
            else "Name yours with --text_column, --prompt_column and --completion_column, or "
            "--messages_column."
        )
        found = [name[:40] for name in names[:20]]
        return GaudiError(f"{where}: a record needs {wanted}, but the columns are {found}. {fix}")
