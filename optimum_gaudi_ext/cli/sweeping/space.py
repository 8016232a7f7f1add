"""Reads a search space from YAML or JSON."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from optimum_gaudi_ext.integrations.optuna import Space
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import is_secret_name, without_secrets

_FORMS = "a list such as [4, 8, 16], or a range such as {low: 1e-5, high: 1e-3, log: true}"
_BOOLEANS = {"true": True, "false": False}


def read_space(path: str) -> Space:
    try:
        entries = _parse(Path(path).expanduser().read_bytes())
        if not isinstance(entries, dict) or not entries:
            raise GaudiError(f"it needs one line for each flag, `name: VALUES`, with {_FORMS}.")
        named = _mapping([(_flag_name(name), values) for name, values in entries.items()])
        return {name: _dimension(name, values) for name, values in named.items()}
    except OSError as error:
        raise GaudiError(f"--space {path} can't be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "").split())
        raise GaudiError(f"--space {path} is neither YAML nor JSON in UTF-8: {cause}") from error
    except GaudiError as error:
        raise GaudiError(f"--space {path}: {error}") from error


def _parse(content: bytes) -> Any:
    try:  # First, since YAML allows no tabs.
        return json.loads(content, object_pairs_hook=_mapping)
    except (json.JSONDecodeError, UnicodeDecodeError):
        return _from_node(yaml.compose(content, yaml.SafeLoader))


def _from_node(node: yaml.Node | None) -> Any:
    """PyYAML's own types would make 1e-5 a string, `no` false and 010 eight."""
    if isinstance(node, yaml.MappingNode):
        return _mapping([(str(key.value), _from_node(value)) for key, value in node.value])
    if isinstance(node, yaml.SequenceNode):
        return [_from_node(item) for item in node.value]
    if not isinstance(node, yaml.ScalarNode) or node.tag.endswith(":null"):
        return None
    return node.value if node.style else _typed(node.value)


def _typed(text: str) -> Any:
    if re.fullmatch(r"[-+]?\d+(_\d{3})*", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise GaudiError(f"{key} appears twice. Keep one.")
        values[key] = value
    return values


def _flag_name(key: str) -> str:
    name = key.removeprefix("--").replace("-", "_")
    if not re.fullmatch(r"[A-Za-z][\w.]*", name, re.ASCII):
        raise GaudiError(f"{key!r} is not the name of a flag.")
    if is_secret_name(name):
        raise GaudiError(f"{name} is named like a secret, and a study stores every value.")
    if name == "output_dir":
        raise GaudiError("output_dir can't be searched: each trial gets a folder of its own.")
    return name


def _dimension(name: str, values: Any) -> list[Any] | dict[str, Any]:
    try:
        if isinstance(values, list) and values:
            return _choices(values)
        if isinstance(values, dict):
            return _range(values)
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
    values = {key: _typed(v.strip()) if isinstance(v, str) else v for key, v in given.items()}
    log = values.pop("log", False)
    log = {"yes": True, "on": True, "no": False, "off": False}.get(str(log).lower(), log)
    if not isinstance(log, bool):
        raise GaudiError(f"has log: {log}, which must be true or false.")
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
