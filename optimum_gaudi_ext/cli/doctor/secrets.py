"""Keeps secrets out of a report that people paste into bug trackers."""

import os
import re
from itertools import pairwise
from typing import Any

HIDDEN = "***"
_WORDS = "token|secret|password|passwd|passphrase|pass|key|apikey|auth|authorization|credentials?"
_SECRET_NAME = re.compile(rf"(?:^|[_-])(?:{_WORDS})(?:$|[_-])|(?:token|password|secret)$", re.I)
# The first group stays.
_PATTERNS = (
    r"(://?)[^/\s]+(?=@)",  # A URL that was taken for a path has lost one slash.
    r"(\w:(?!/))\S+(?=@)",  # With no scheme, or a slash in the password.
    r"(\bhf_)[A-Za-z0-9]{16,}",
    r"(\bBearer )\S+",
    rf"((?<![a-z])(?:{_WORDS}|sig|signature)=)[^\s&,;'\"]+",
)
_SHORTEST_SECRET = 6  # Hiding every "1" or "false" would leave nothing to read.


class Redactor:
    """Hides the values of variables and flags with a secret's name, wherever they turn up."""

    def __init__(self, flags: list[str]) -> None:
        named = [*os.environ.items(), *(flag.partition("=")[::2] for flag in flags)]
        named += [pair for pair in pairwise(flags) if _is_flag_and_value(*pair)]
        values = {value.strip() for name, value in named if _SECRET_NAME.search(name)}
        long_enough = (value for value in values if len(value) >= _SHORTEST_SECRET)
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: HIDDEN if _SECRET_NAME.search(k) else self(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, HIDDEN)
            for pattern in _PATTERNS:
                value = re.sub(pattern, rf"\1{HIDDEN}", value, flags=re.IGNORECASE)
        return value


def _is_flag_and_value(first: str, second: str) -> bool:
    return first.startswith("-") and "=" not in first and not second.startswith("--")
