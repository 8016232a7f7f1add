"""Alpaca's, ShareGPT's and OpenAI's records with no flag, and `--preview` with a tokenizer."""

import csv
import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.reading import Data
from tests.support import tiny

TOOL = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": 1}}
ALPACA = {"instruction": "Add.", "input": "1 2", "output": "3"}
ALPACA |= {"system": "Be brief.", "history": [["Hi", "Hello"]]}


def turns(*texts):
    return [dict(zip(("role", "content"), text.split(": "), strict=True)) for text in texts]


def write(*records, name="a.jsonl"):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), name)
    elif name.endswith(".csv"):  # A list is written as Python prints it, as by pandas.
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([map(str.title, records[0]), *map(dict.values, records)])
    else:
        Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


def read(*records, name="a.jsonl", **columns):
    chats = Data([write(*records, name=name)], Columns(**columns))
    return [(chat.messages, chat.replies, chat.tools) for chat in chats]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_every_part_of_an_alpaca_record_is_kept(name):
    bare = {"instruction": "Count.", "input": "", "output": "1", "system": None, "history": []}
    found = read(ALPACA | {"text": "all of it"}, bare | {"text": "again"}, name=name)
    whole = ("system: Be brief.", "user: Hi", "assistant: Hello", "user: Add.\n1 2", "assistant: 3")
    assert found == [(turns(*whole), [2, 4], []), (turns("user: Count.", "assistant: 1"), [1], [])]


def test_dollys_names_are_alpacas_too():
    record = {"instruction": "Add.", "context": "1 2", "response": "3", "category": "sums"}
    assert read(record) == [(turns("user: Add.\n1 2", "assistant: 3"), [1], [])]


def test_the_flag_still_chooses_alpacas_text():
    (record,) = Data([write(ALPACA | {"text": "all"})], Columns(text="text"))
    assert record.parts == ["all"]


def test_sharegpt_openai_and_typed_parts_give_one_chat():
    said = [
        ("human", "1+0?"),
        ("function_call", json.dumps(CALL)),
        ("observation", "1"),
        ("gpt", "1"),
    ]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in said]}
    sharegpt |= {"system": "Add.", "tools": json.dumps([TOOL])}
    opening, closing = turns("system: Add.", "user: 1+0?"), turns("tool: 1", "assistant: 1")
    tools = [{"type": "function", "function": TOOL}]
    call = {"type": "function", "function": CALL}
    as_string = {**call, "function": {**CALL, "arguments": '{"a": 1}'}}
    parts = [{"type": "tool_call", "value": json.dumps(CALL)}]
    others = (
        {"messages": [*opening, {"role": "assistant", **fields}, *closing], "tools": tools}
        for fields in ({"tool_calls": [as_string]}, {"content": parts})
    )
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    assert read(sharegpt, *others) == [([*opening, reply, *closing], [2, 4], tools)] * 3


def test_a_reply_with_no_loss_weight_is_only_context():
    chat = turns("user: 1?", "assistant: 2", "user: No.", "assistant: 1")
    chat[1]["loss_weight"] = 0.0
    assert read({"messages": chat})[0][1] == [3]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (ALPACA | {"history": [["Hi"]]}, "must hold pairs"),
        (ALPACA | {"images": ["cat.png"]}, "learns text alone"),
        ({"messages": turns("user: 1?", "assistant: 2"), "label": False}, "a bad one"),
        ({"conversations": turns("user: 1?"), "chosen": "1", "rejected": "2"}, "as for DPO"),
    ],
)
def test_a_record_that_would_teach_something_else_is_refused(record, cause, name):
    with pytest.raises(GaudiError, match=f"{name}, .*{cause}"):
        read(record, name=name)


def preview(capsys, *flags, status=0):
    tiny.model("llama", max_position_embeddings=9000).config.save_pretrained("model")
    tiny.byte_tokenizer().save_pretrained("model")
    assert main(["train", "--preview", "--model", "model", "--data", "a.jsonl", *flags]) == status
    return "".join(capsys.readouterr())


def test_the_preview_marks_what_is_learnt_and_needs_no_weights(capsys):
    write(ALPACA, *({"instruction": "a" * n, "output": "b"} for n in range(1, 100)))
    shown = preview(capsys)
    assert (
        '    context  "Be brief.\\n\\n### Instruction:\\nHi\\n\\n### Response:\\n"\n'
        '    LEARNT   "Hello<end>"\n'
        '    context  "\\n\\n### Instruction:\\nAdd.\\n1 2\\n\\n### Response:\\n"\n'
        '    LEARNT   "3<end>"\n'
    ) in shown
    assert "shortest 36, median 85, 90% within 124, 99% within 133, longest 134." in shown
    assert "--max_length is 256, from the data" in shown
    assert " 206 of " in shown
    assert "3 records skipped, as the prompt fills" in preview(capsys, "--max_length", "130")
    assert sorted(os.listdir()) == ["a.jsonl", "model"]


@pytest.mark.parametrize(
    ("records", "length"),
    [
        ([{"prompt": "a" * 126, "completion": "b"}], 128),
        ([{"prompt": "a" * 127, "completion": "b"}], 256),
        ([{"prompt": "a", "completion": "b"}, {"prompt": "a" * 5000, "completion": "b"}], 5120),
        ([{"text": "a" * 9000}], 128),  # Or there would be too few rows.
        ([{"text": "a" * 50_000}], 512),
        ([{"text": "a" * 200}] * 300, 256),
    ],
    ids=range(6),
)
def test_the_length_comes_from_the_data(records, length, capsys):
    write(*records)
    assert f"--max_length is {length}," in preview(capsys)


def test_a_template_by_name_from_a_file_or_from_another_model(capsys):
    template = "{% for m in messages %}{{ m.role[0] }}={{ m.content }};{% endfor %}"
    template += "{{ 'a=' if add_generation_prompt }}"
    Path("mine.jinja").write_text(template, encoding="utf-16")
    (other := tiny.byte_tokenizer()).chat_template = template
    other.save_pretrained("other")
    write({"instruction": "1?", "output": "1"})
    for choice in ("mine.jinja", "other", template):
        assert '"u=1?;a="\n    LEARNT   "1;<end>"' in preview(capsys, "--chat_template", choice)
    with pytest.warns(GaudiWarning, match=r"writes <\|im_end\|> <\|im_start\|>, for which"):
        assert "<|im_start|>user" in preview(capsys, "--chat_template", "ChatML")
