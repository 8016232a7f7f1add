"""A YAML or JSON file in place of flags. It becomes flags, so it is checked as they are."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import YAMLError

from optimum_gaudi_ext.finetune.data.files.decoding import fragments
from optimum_gaudi_ext.planning.messages import GaudiError

_MOST = 100_000  # Characters, with each alias written out.
_USE = "It holds flags, such as `max_steps: 100`. To train on a file, pass --data FILE."


def read_flags(path: Path, encoding: str | None = None) -> dict[str, list[str]]:
    """Each entry's words for the command line, under its place in the file."""
    text = ""
    for part in fragments(path, encoding):
        if len(text := text + part) > _MOST:
            raise _too_large(path)
    flags, seen = {}, set()
    for line, key, value in (_json if path.suffix.lower() == ".json" else _yaml)(path, text):
        name = key.strip().lstrip("-").replace("-", "_").lower()
        if not re.fullmatch(r"\w+", name):
            raise GaudiError(f"{path}, line {line}: this key is no flag's name. {_USE}")
        if name in seen:
            raise GaudiError(f"{path}, line {line}: {name} is given twice. Keep one.")
        seen.add(name)
        if isinstance(value, list):
            flags[f"{path}, line {line}, {name}"] = [f"--{name}", *map(_word, value)]
        elif value is not None:
            flags[f"{path}, line {line}, {name}"] = [f"--{name}={_word(value)}"]
    return flags


def _too_large(path: Path) -> GaudiError:
    return GaudiError(f"{path} is too large for a file of flags. {_USE}")


def _size(node: Any, room: int) -> int:
    """Aliases of aliases can stand for billions of values, so it stops counting past `room`."""
    if isinstance(node, ScalarNode):
        return len(node.value) or 1
    size = 1
    for part in node.value if isinstance(node, SequenceNode) else chain(*node.value):
        if (size := size + _size(part, room - size)) > room:
            break
    return size


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _yaml(path: Path, text: str) -> list[tuple[int, str, Any]]:
    """Scalars stay as they were typed: `no` is a save strategy, and 007 a run's name."""
    yaml = YAML(typ="safe", pure=True)

    def value(node: Any) -> Any:
        if isinstance(node, SequenceNode):
            return [value(item) for item in node.value]
        if isinstance(node, MappingNode):  # It becomes JSON, so its values need their types.
            return yaml.constructor.construct_document(node)
        if node.value == "" and not node.style:
            raise GaudiError(f"{path}, line {node.start_mark.line + 1}: a value is missing.")
        return None if node.tag.endswith(":null") else node.value

    try:
        if not isinstance(root := yaml.compose(text), MappingNode):
            raise GaudiError(f"{path} is no file of flags. {_USE}")
        if _size(root, _MOST) > _MOST:
            raise _too_large(path)
        return [(key.start_mark.line + 1, str(key.value), value(node)) for key, node in root.value]
    except GaudiError:
        raise
    except (YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        problem = re.sub(r""" (['"]).{3,}\1.*""", "", str(problem))  # It may quote a secret.
        line = f", line {mark.line + 1}" if mark else ""
        raise GaudiError(f"{path}{line}: not valid YAML ({problem}).") from None


def _json(path: Path, text: str) -> list[tuple[int, str, Any]]:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise GaudiError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {_USE}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise GaudiError(f"{path}: not valid JSON ({error}). {_USE}") from error
    if not isinstance(values, dict):
        raise GaudiError(f"{path} is no file of flags. {_USE}")
    keys = [key for key, _ in json.loads(text, object_pairs_hook=list)]  # Doubled ones too.
    return [(text.partition(f'"{key}"')[0].count("\n") + 1, key, values[key]) for key in keys]
