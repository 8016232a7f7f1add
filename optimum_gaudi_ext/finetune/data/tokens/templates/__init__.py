"""Our own chat templates, and a preamble that gives any a place for tools and reasoning."""

import datetime
import functools
import json
import re
from pathlib import Path
from typing import Any

NAMES = ("alpaca", "chatml")
# What a template mentions if it has its own place for each.
_SIGNS = {
    "tools": r"""(?<![\w.'"])tools\b""",
    "calls": r"tool_calls",
    "results": r"""["']tool["']""",
    "reasoning": r"reasoning|thinking|</think>",
}


def built_in(name: str) -> str:
    return Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8").rstrip()


def lacks(template: str) -> list[str]:
    return [part for part, sign in _SIGNS.items() if not re.search(sign, template)]


def parts_of(messages: list[dict[str, Any]], tools: list[Any]) -> set[str]:
    """Those that a template would drop without a trace if it had no place for them."""
    keys = {key for message in messages for key in message}
    has = {"tools": tools, "calls": "tool_calls" in keys, "reasoning": "reasoning_content" in keys}
    return {part for part in has if has[part]}


def with_preamble(template: str, lacking: list[str]) -> str:
    """It writes any other chat as `template` does."""
    return f"{{%- set as_text = {json.dumps(lacking)} -%}}\n{built_in('preamble')}{template}"


@functools.lru_cache(maxsize=8)
def on_day(day: datetime.date, template: str) -> str:
    """With its clock stopped. Transformers would hand a function of ours to it as a string."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("-", "") for letter in "aAbBcdDefFHIjmMpSTxXyYzZ"]
    steps = "".join(f".replace('{code}', {json.dumps(day.strftime(code))})" for code in codes)
    return f"{{% macro strftime_now(f) %}}{{{{ f{steps} }}}}{{% endmacro %}}{{{{ '' }}}}{template}"
