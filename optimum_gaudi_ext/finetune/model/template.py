"""`--chat_template`: one of ours by name, a file, Jinja itself, or another model's."""

import os
import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from optimum_gaudi_ext.finetune.data.files.decoding import fragments
from optimum_gaudi_ext.finetune.data.tokens import templates
from optimum_gaudi_ext.finetune.model.loading import load
from optimum_gaudi_ext.planning.messages import GaudiError

_JINJA = re.compile(r"\{[{%]")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_MARK = re.compile(r"<\|\w+\|>|<\w+_of_\w+>")
_MAX_BYTES = 1_000_000
_TAKES = f"Name {', '.join(templates.NAMES)}, a Jinja file, or a model that has a chat template."


def set_template(tokenizer: Any, choice: str, encoding: str | None) -> list[str]:
    """Returns what to warn of."""
    tokenizer.chat_template = template = _read(choice, encoding)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise GaudiError(
            f"--chat_template is not valid Jinja, in line {error.lineno}: {error.message}"
        ) from error
    except Exception:  # It may ask for more than this chat has. Each record is checked later.
        pass
    if missing := sorted({*_MARK.findall(str(template))} - tokenizer.get_vocab().keys()):
        return [
            f"--chat_template writes {' '.join(missing)}, for which this model has no tokens. They "
            "are learnt as plain text, which its answers will show. --chat_template alpaca needs "
            "no tokens of its own."
        ]
    return []


def _read(choice: str, encoding: str | None) -> Any:
    if choice.lower() in templates.NAMES:
        return templates.built_in(choice.lower())
    if _JINJA.search(choice):
        return choice
    path = Path(os.path.expanduser(choice))
    if os.path.isfile(path):
        text = "".join(fragments(path, encoding)) if path.stat().st_size < _MAX_BYTES else ""
        if path.suffix.lower() == ".json" or not _JINJA.search(text):
            raise GaudiError(f"--chat_template {choice} is no Jinja template. {_TAKES}")
        return text
    is_a_path = path.suffix.lower() in (".jinja", ".j2") or os.path.isdir(path.parent.name)
    if not (choice and os.path.isdir(path)) and (is_a_path or not _HUB_NAME.fullmatch(choice)):
        raise GaudiError(f"--chat_template {choice}: there is no such file. {_TAKES}")
    if not (template := load(AutoTokenizer, "--chat_template", str(path)).chat_template):
        raise GaudiError(f"--chat_template {choice} has no chat template. {_TAKES}")
    return template
