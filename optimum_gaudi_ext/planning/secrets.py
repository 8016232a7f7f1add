"""The one rule for what a secret is. Whatever we store, print or upload goes through it."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization"
    r"|(token|api_?key)$|(^|_)(key|pass|auth)$"
)
# A tokenizer's tokens and a record's keys. Any other token or key counts as a secret.
_PLAIN_NAME = re.compile(
    r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|special|image|audio|video|per|next"
    r"|first|last|placeholder|initializer)_token$"
    r"|(^|_)(text|label|input|output|prompt|response|completion|messages|chosen|rejected|question"
    r"|answer|source|target|image|audio|column|data|sort|metric|loss)_key$"
)
# The first group stays.
_CREDENTIALS = re.compile(
    r"(://?[^/:\s]*:)\S+(?=@)"  # A URL that was taken for a path has lost one slash.
    r"|(://?)[^/:\s]+(?=@)"
    r"|((?<![\w/@.:-])[\w.-]+:(?!/))[^\s:]+(?=@[\w-]+(?:\.[\w-]+)+)"  # With no scheme.
    r"|(\bhf_)[A-Za-z0-9]{16,}"
    r"|(\bBearer )\S+"
)
_USER_ALONE = 2
_PARAMETER = re.compile(r"(?<![\w-])([\w-]+)=")
# As JSON and Python's `repr` write a field. The value may lack its end.
_QUOTED_FIELD = re.compile(r"""(?<![\w-])([\w-]+)(?:["']\s*:\s*|=)(["'])((?:\\.|(?!\2).)*)""")
_WORD = re.compile(r"[^\s&,;'\"]+")
_URL_ONLY_NAMES = ("pwd", "sig", "signature", "x-amz-signature")
_SHORTEST_SECRET = 6  # Hiding every "1" or "false" would leave nothing to read.
_DEPTH = 6


def is_secret_name(name: object) -> bool:
    """Of a flag, a variable, a field or a key."""
    words = re.sub(r"\W", "_", str(name).lower())
    return bool(_SECRET_NAME.search(words)) and not _PLAIN_NAME.search(words)


def hide(text: str, flags: Sequence[str] = ()) -> str:
    """Text to print: without credentials, or the values of secret variables and of such `flags`."""
    return hide_values(text, secret_values(flags))


def hide_values(text: str, values: Sequence[str]) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    return without_credentials(text)


def secret_values(flags: Sequence[str]) -> list[str]:
    """Of the environment and of `flags`, in each spelling that may be printed. Longest first."""
    named = [*os.environ.items(), *(flag.partition("=")[::2] for flag in flags)]
    named += [pair for pair in pairwise(flags) if _is_flag_and_value(*pair)]
    values = {value.strip() for name, value in named if is_secret_name(name)}
    values |= {found for text in (*os.environ.values(), *flags) for found in _secrets_within(text)}
    values = {value for value in values if len(value) >= _SHORTEST_SECRET}
    spelt = {text for value in values for text in _spellings(value)}
    return sorted((text for text in spelt if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)


def _secrets_within(text: str) -> Iterator[str]:
    """A program may take a URL or a list of options apart, and print the parts."""
    for found in _CREDENTIALS.finditer(text):
        if found.lastindex != _USER_ALONE:  # That may be a plain name.
            secret = found[0].removeprefix(found[found.lastindex or 0])
            yield from (secret, unquote(secret))
    for word in _WORD.findall(text):
        if start := _start_of_a_secret(word):
            yield word[start:]
    yield from (field[3] for field in _QUOTED_FIELD.finditer(text) if is_secret_name(field[1]))


def _spellings(value: str) -> Iterator[str]:
    yield from (value, *value.splitlines(), repr(value)[1:-1], json.dumps(value)[1:-1])
    yield from (quote(os.fsencode(value), safe=""), quote_plus(os.fsencode(value)))


def without_credentials(text: str) -> str:
    """Hides what is a secret by its form alone, as in a URL, so it is the same on any machine."""
    text = _CREDENTIALS.sub(lambda found: f"{found[found.lastindex or 0]}{HIDDEN}", text)
    return _WORD.sub(_hide_parameter, text) if "=" in text else text


def command_without_secrets(words: Sequence[str]) -> list[str]:
    """A command to store, with a variable of the shell in the place of each secret flag's value."""
    kept: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        for part in (flag, value) if equals and variable_for(flag) else (word,):
            variable = variable_for(kept[-1]) if kept else None
            is_value = not part.startswith("--") and part.lower() not in ("true", "false")
            kept.append(variable if variable and is_value else _text_without_secrets(part))
    return kept


def variable_for(flag: str) -> str | None:
    """What stands for the value of `flag`, if that is a secret."""
    if not (re.fullmatch(r"--[\w.-]+", flag) and is_secret_name(flag[2:])):
        return None
    name = re.sub(r"\W", "_", flag[2:]).upper()
    return (
        "$HF_TOKEN" if re.fullmatch("(HF_|(PUSH_TO_)?HUB_|USE_AUTH_)?TOKEN", name) else f"${name}"
    )


def without_secrets(value: Any, stand_in: str | None = HIDDEN, depth: int = _DEPTH) -> Any:
    """Settings to store or show. What holds no secret is returned as it is; the rest is copied."""
    if isinstance(value, Enum | type) or not depth:
        return value
    if isinstance(value, str):
        return value if (hidden := _text_without_secrets(value)) == value else hidden
    if type(value) in (list, tuple):
        items = [without_secrets(item, stand_in, depth - 1) for item in value]
        return (
            value if all(a is b for a, b in zip(items, value, strict=True)) else type(value)(items)
        )
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    changed = {}
    for name, item in held.items():
        secret = isinstance(item, str) and is_secret_name(name)
        if (kept := stand_in if secret else without_secrets(item, stand_in, depth - 1)) is not item:
            changed[name] = kept
    if changed:
        value = copy.copy(value)
        (value if isinstance(value, dict) else vars(value)).update(changed)
    return value


def _text_without_secrets(text: str) -> str:
    """A flag such as --lr_scheduler_kwargs holds JSON, whose keys may name a secret."""
    with suppress(ValueError, RecursionError):
        settings = json.loads(text) if text.lstrip().startswith(("{", "[")) else None
        if (safe := without_secrets(settings)) is not settings:
            return json.dumps(safe)
    return without_credentials(text)


def _hide_parameter(word: re.Match[str]) -> str:
    start = _start_of_a_secret(word[0])
    return word[0][:start] + HIDDEN if start else word[0]


def _start_of_a_secret(word: str) -> int | None:
    for found in _PARAMETER.finditer(word[:-1]):
        if is_secret_name(found[1]) or found[1].lower() in _URL_ONLY_NAMES:
            return found.end()
    return None


def _is_flag_and_value(first: str, second: str) -> bool:
    return first.startswith("-") and "=" not in first and not second.startswith("--")
