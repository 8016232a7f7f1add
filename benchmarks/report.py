"""Puts a benchmark's results into the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(name, text, page_name="performance.md"):
    page = ROOT / "docs" / page_name
    section = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    content, found = section.subn(lambda marks: f"{marks[1]}{text}\n{marks[2]}", page.read_text())
    if found != 1:
        raise SystemExit(f"{page} has no section {name}.")
    page.write_text(content)
