"""The files that go with a model's weights. A result gets the base's own, not a rewrite of them.

Transformers writes a config and a tokenizer in its newest format, and leaves out what it does not
read. Converters and older servers then fail, or fall back on defaults without a word.
"""

import json
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

Files = dict[str, bytes]

# A loader would prefer these to the files of a model that has none of them.
READ_IF_PRESENT = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "*processor_config.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
# By name, since a model's folder may also hold data, keys or a run's state, and a result is shared.
PATTERNS = (
    *READ_IF_PRESENT,
    *(
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "audio_tokenizer_config.json",
    ),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "*.spm", "*.bpe", "vocab.txt", "*_vocab*.txt"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "*_LICEN[CS]E*", "COPYING*", "NOTICE*", "Notice*"),
    *(
        "*USE_POLICY*",
        "configuration_*.py",
        "modeling_*.py",
        "tokenization_*.py",
        "*processing_*.py",
    ),
)
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*")
_AUTO_MAP = re.compile(rb'"auto_map":\s*[{[]([^}]*)')
_CLASS = re.compile(rb'"(\w+)\.\w+"')
_RELATIVE_IMPORT = re.compile(rb"^\s*from \.(\w+) import", re.MULTILINE)


def read(folder: Path, patterns: list[str]) -> Files:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in found if path.is_file()
    }


def code_named_by(files: Files) -> set[str]:
    """The modules in an `auto_map`, and those that a module imports from beside it."""
    names = set()
    for name, content in files.items():
        if name.endswith(".py"):
            names.update(_RELATIVE_IMPORT.findall(content))
        elif name.endswith("config.json") and (found := _AUTO_MAP.search(content)):
            names.update(_CLASS.findall(found[1]))
    return {f"{name.decode()}.py" for name in names}


def write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)  # It may be a link to the base's.
        (folder / name).write_bytes(content)


def edit(files: Files, name: str, change: Callable[[dict[str, Any]], object]) -> None:
    """A file that needs no change keeps its bytes."""
    if name in files:
        change(settings := json.loads(files[name]))
        if json.dumps(settings) != json.dumps(json.loads(files[name])):
            files[name] = json.dumps(settings, indent=2).encode() + b"\n"


def of_tokenizer(files: Files, stored: Any, trained: Any) -> Files:
    """All but the model's configs, with the end token and the template that it was trained with."""
    files = {n: c for n, c in files.items() if n not in ("config.json", "generation_config.json")}
    if trained.eos_token != stored.eos_token:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            edit(files, name, lambda settings: settings.update(eos_token=trained.eos_token))
    if (template := trained.chat_template) != stored.chat_template:
        files = {n: c for n, c in files.items() if not any(fnmatchcase(n, p) for p in _TEMPLATES)}
        default = template.get("default") if isinstance(template, dict) else template

        def replace(settings: dict[str, Any]) -> None:
            if "chat_template" in settings:
                settings["chat_template"] = default

        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            edit(files, name, replace)
    return files
