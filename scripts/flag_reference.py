"""Writes the manual's flag tables from the dataclasses. `make docs` runs it."""

import argparse
import dataclasses
import re

from benchmarks.report import publish, table
from optimum_gaudi_ext.training.flags.fields import GaudiFields
from optimum_gaudi_ext.training.flags.removed import REMOVED


def as_markdown(help_text):
    return re.sub(r"--\w+", r"`\g<0>`", help_text)


def gaudi_flags():
    rows = []
    for field in dataclasses.fields(GaudiFields):
        text, choices = field.metadata["help"], field.metadata.get("choices")
        if text != argparse.SUPPRESS:
            one_of = f" One of {', '.join(f'`{c}`' for c in choices)}." if choices else ""
            default = "unset" if field.default is None else f"`{field.default}`"
            rows.append([f"`--{field.name}`", default, as_markdown(text) + one_of])
    return table(["Flag", "Default", "What it does"], rows)


def removed_flags():
    rows = []
    for name, old in REMOVED.items():
        outcome = "An error. " if old.refused else "No effect, and a warning. " * old.ignored
        variable = f" Sets `{old.variable}`." if old.variable else ""
        rows.append([f"`--{name}`", outcome + as_markdown(old.help) + variable])
    return table(["Flag", "On Transformers 5"], rows)


TABLES = {"flags.md": gaudi_flags, "migrating.md": removed_flags}

if __name__ == "__main__":
    for page, make_table in TABLES.items():
        publish("flags", make_table(), page)
