"""Chats, the real templates that TRL ships, and what becomes of the one under the other."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.reading import Data
from optimum_gaudi_ext.finetune.data.rows import pack
from optimum_gaudi_ext.finetune.data.tokens.sequences import Sequences
from tests.support import tiny

TRL = importlib.util.find_spec("trl")
needs_templates = pytest.mark.skipif(not TRL, reason="needs TRL's templates")
SPECIAL = r"<\|\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?INST\]"


def user(text):
    return {"role": "user", "content": text}


def reply(text=None, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments='{"turns": 3}'):
    return {"type": "function", "function": {"name": "spin", "arguments": arguments}}


def template(name):
    return Path(TRL.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def tokenizer_with(text):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, text))), special_tokens=True)
    tokenizer.bos_token, tokenizer.chat_template = "<end>", text
    return tokenizer


def sequences(tokenizer, chats, length=4000, recipe=None, **columns):
    lines = (json.dumps({"messages": chat, **columns}) for chat in chats)
    Path("a.jsonl").write_text("\n".join(lines))
    return Sequences(Data(["a.jsonl"], Columns()), tokenizer, length, recipe)


def prompts_and_replies(tokenizer, chat, **options):
    """Each run of learnt tokens, after all that comes before it in its sequence."""
    found = []
    for row in pack(
        sequences(tokenizer, [chat], **options), options.get("length", 4000)
    ).unpacked():
        marks = "".join("_" if label == -100 else "x" for label in row["labels"].tolist())
        for run in re.finditer("x+", marks):
            parts = (row["input_ids"][: run.start()], row["labels"][run.start() : run.end()])
            found.append(tuple(map(tokenizer.decode, parts)))
    return found
