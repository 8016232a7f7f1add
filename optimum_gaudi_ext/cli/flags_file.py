"""A YAML or JSON file in place of flags. It becomes flags, so it is checked as they are."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from optimum_gaudi_ext.cli.data.decoding import fragments
from optimum_gaudi_ext.planning.messages import GaudiError

SUFFIXES = (".yaml", ".yml", ".json")
_MAX_BYTES = 1_000_000
_USE = "It holds flags, such as `max_steps: 100`. To train on a file, pass --data FILE."


class _Loader(yaml.SafeLoader):
    """YAML 1.1 takes 1e-5 for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_flags(path: Path, encoding: str | None = None) -> dict[str, list[str]]:
    """Each entry's words for the command line, under its place in the file."""
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise GaudiError(f"{path} is too large for a file of flags. {_USE}")
    text = "".join(fragments(path, encoding))
    flags: dict[str, list[str]] = {}
    seen: set[str] = set()
    for line, key, value in (_json if path.suffix.lower() == ".json" else _yaml)(path, text):
        name = key.strip().lstrip("-").replace("-", "_").lower()
        if not re.fullmatch(r"\w+", name):
            raise GaudiError(f"{path}, line {line}: this key is no flag's name. {_USE}")
        if name in seen:
            raise GaudiError(f"{path}, line {line}: {name} is given twice. Keep one.")
        seen.add(name)
        if value is not None:
            flags[f"{path}, line {line}, {name}"] = _words(name, value)
    return flags


def _words(name: str, value: Any) -> list[str]:
    def word(item: Any) -> str:
        return item if isinstance(item, str) else json.dumps(item, default=str)

    if isinstance(value, list):
        return [f"--{name}", *map(word, value)]
    return [f"--{name}={word(value)}"]


def _yaml(path: Path, text: str) -> Iterator[tuple[int, str, Any]]:
    """Scalars stay as they were typed: `no` is a save strategy, and 007 a run's name."""

    def value(node: Any) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return _Loader("").construct_document(node)
        if node.value == "" and not node.style:
            line = node.start_mark.line + 1
            raise GaudiError(
                f"{path}, line {line}: a value is missing. Give one, or drop the line."
            )
        return None if node.tag.endswith(":null") else node.value

    try:
        root = yaml.compose(text, _Loader)
        if not isinstance(root, yaml.MappingNode):
            raise GaudiError(f"{path} is no file of flags. {_USE}")
        for key, node in root.value:
            yield key.start_mark.line + 1, str(key.value), value(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r" '[^']{3,}'$", "", str(error.problem))  # It may quote a secret.
        raise GaudiError(f"{path}, line {line}: not valid YAML ({problem}).") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, GaudiError):
            raise
        raise GaudiError(f"{path}: not valid YAML ({error}).") from error


def _json(path: Path, text: str) -> Iterator[tuple[int, str, Any]]:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise GaudiError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {_USE}"
        ) from error
    if not isinstance(values, dict):
        raise GaudiError(f"{path} is no file of flags. {_USE}")
    for key, _ in json.loads(text, object_pairs_hook=list):  # With any key that is doubled.
        yield text.count("\n", 0, max(text.find(f'"{key}"'), 0)) + 1, key, values[key]
