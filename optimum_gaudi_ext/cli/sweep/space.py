"""Reads a search space from YAML or JSON."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import is_secret_name, without_secrets

_FORMS = "a list such as [4, 8, 16], or a range such as {low: 1e-5, high: 1e-3, log: true}"


class Flag(NamedTuple):
    spelling: str
    values: list[Any] | dict[str, Any]  # Its choices, or its range.
    off: str | None = None  # For a flag that takes no value: what stands for false.

    def words(self, value: Any) -> list[str]:
        if self.off is not None:
            return [self.spelling] if value else self.off.split()
        return (
            [f"{self.spelling}={value}"] if str(value)[:1] == "-" else [self.spelling, str(value)]
        )


class _Constructor(SafeConstructor):
    """Leaves 64_32, 0x10 and 2026-01-31 as the text that they are on a command line."""

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, _: Any) -> bool:
        return bool(_mapping([*mapping.items(), (key, None)]))


for _type in ("int", "float", "timestamp"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_type}", lambda _, node: _number(node.value))


def read_space(path: str) -> dict[str, Flag]:
    try:
        entries = _parse(Path(path).expanduser().read_bytes())
        if not isinstance(entries, dict) or not entries:
            raise GaudiError(f"it needs one line for each flag, `name: VALUES`, with {_FORMS}.")
        return _mapping([_entry(str(key), values) for key, values in entries.items()])
    except OSError as error:
        raise GaudiError(f"--space {path} can't be read: {error.strerror}.") from error
    except GaudiError as error:
        raise GaudiError(f"--space {path}: {error}") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "").split())
        raise GaudiError(f"--space {path} is neither YAML nor JSON in UTF-8: {cause}") from error


def _parse(content: bytes) -> Any:
    try:  # First, since YAML misreads some of JSON's escapes.
        return json.loads(content, object_pairs_hook=_mapping)
    except (json.JSONDecodeError, UnicodeDecodeError):
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        return yaml.load(content)


def _number(text: str) -> Any:
    if re.fullmatch(r"[-+]?\d+(_\d{3})*", text):
        return int(text)
    return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) else text


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise GaudiError(f"{key} appears twice. Keep one.")
        values[key] = value
    return values


def _entry(key: str, values: Any) -> tuple[str, Flag]:
    spelling = "--" + key.removeprefix("--")
    name = spelling[2:].replace("-", "_")
    if not re.fullmatch(r"[A-Za-z][\w.]*", name, re.ASCII):
        raise GaudiError(f"{key!r} is not the name of a flag.")
    if is_secret_name(name):
        raise GaudiError(f"{name} is named like a secret, and a study stores every value.")
    if name == "output_dir":
        raise GaudiError("output_dir can't be searched: each trial gets a folder of its own.")
    try:
        if isinstance(values, dict):
            return name, Flag(spelling, _range({str(k): v for k, v in values.items()}))
        if isinstance(values, list) and spelling in _choices(values):
            if len(values) != 2:
                raise GaudiError(f'takes no value, so it has two choices, as in [{spelling}, ""].')
            off = str(values[values[0] == spelling])
            return name, Flag(spelling, [value == spelling for value in values], off)
        if isinstance(values, list) and values:
            return name, Flag(spelling, values)
        raise GaudiError(f"must be {_FORMS}, not {json.dumps(values)}.")
    except GaudiError as error:
        raise GaudiError(f"{name} {error}") from error


def _choices(values: list[Any]) -> list[Any]:
    for index, value in enumerate(values):
        if not (isinstance(value, str | bool) or _is_number(value)) or "\0" in str(value):
            raise GaudiError(
                f"has the choice {json.dumps(value)}. Each must be a number, true, false or text; "
                "put quotes around JSON."
            )
        if without_secrets(value) is not value:
            raise GaudiError("has a choice with a password or a token, which a study would store.")
        if value in values[:index]:
            raise GaudiError(f"has the choice {value} twice. Keep one; decimals take a point.")
    return values


def _range(given: dict[str, Any]) -> dict[str, Any]:
    if not {"low", "high"} <= given.keys() <= {"low", "high", "log", "step"}:
        raise GaudiError(f"needs low and high, and may have log or step, not {', '.join(given)}.")
    values = {key: _number(v.strip()) if isinstance(v, str) else v for key, v in given.items()}
    log = str(values.pop("log", False)).lower() in ("true", "yes", "on")
    if not log and str(given.get("log", False)).lower() not in ("false", "no", "off"):
        raise GaudiError(f"has log: {given['log']}, which must be true or false.")
    for key, value in values.items():
        if not _is_number(value):
            raise GaudiError(f"has {key}: {json.dumps(value)}, which is not a finite number.")
    whole = all(isinstance(value, int) for value in values.values())
    numbers = {key: value if whole else float(value) for key, value in values.items()}
    low, high, step = numbers["low"], numbers["high"], numbers.get("step")
    if low > high:
        raise GaudiError(f"has low ({low}) above high ({high}). Swap them.")
    if log and low <= 0:
        raise GaudiError(f"has a log scale, which can't reach zero. Raise low ({low}) above 0.")
    if whole and (low, high, step) == (0, 1, None):
        raise GaudiError("could be whole or fractional. Write {low: 0.0, high: 1.0} or [0, 1].")
    if step is not None:
        if log or step <= 0:
            raise GaudiError("has a step, which must be above 0 and can't go with log.")
        if not math.isclose((high - low) / step, round((high - low) / step)):
            raise GaudiError(f"doesn't reach {high} from {low} in steps of {step}.")
    return {**numbers, "log": log}


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
