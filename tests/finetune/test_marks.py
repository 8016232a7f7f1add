"""The marks and attachments that other tools' files put on messages, their parts and records."""

import json

import pytest

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.reading import Data
from tests.finetune.chat_records import (
    call,
    needs_templates,
    prompts_and_replies,
    reply,
    template,
    tokenizer_with,
    user,
)
from tests.finetune.test_formats import read, write

CALL = json.dumps(call({"turns": 3})["function"])


def part(text, **marks):
    return {"type": "text", "text": text, **marks}


def ranges(*spans):
    return [dict(zip(("begin_offset", "end_offset", "train"), span, strict=True)) for span in spans]


def chat_with(*messages):
    return {"messages": [user("1?"), *messages, user("No."), reply("One.")]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("is_learnt", [True, False])
def test_each_tools_mark_says_whether_a_reply_is_learnt(is_learnt, name):
    replies = [reply("Two.", **{key: is_learnt}) for key in ("train", "training", "loss")]
    replies += [reply("Two.", **{key: 1.0 * is_learnt}) for key in ("weight", "loss_weight")]
    replies += [reply("Two.", **{key: is_learnt}) for key in ("trainable", "loss_mask")]
    replies += [
        reply("Two.", masked=not is_learnt),
        reply("Two.", loss=True, loss_scale=int(is_learnt)),
        {"from": "gpt", "value": "Two.", "train": str(is_learnt), "weight": None},
        reply("Two.", train_detail=ranges((0, 1, is_learnt), (2, 3, is_learnt))),
        reply([part("Tw", train=is_learnt), {"content": "o.", "weight": int(is_learnt)}]),
        reply([part("Two.", train=is_learnt)], train=not is_learnt),
    ]
    found = read(*map(chat_with, replies), name=name)
    assert [learnt for _, learnt, _ in found] == [[1, 3] if is_learnt else [3]] * len(replies)
    assert {messages[1]["content"] for messages, _, _ in found} == {"Two."}


def test_a_mark_that_parquet_leaves_empty_is_none():
    record = chat_with(reply("Two.", train=False, images=[], train_detail=ranges((0, 3, False))))
    assert read(record, name="a.parquet")[0][1] == [3]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([reply("Two.", mask=True)], "mask may mean that it is learnt, or that it is not"),
        ([reply(tool_calls=[call("[" * 600 + "]" * 600)])], "nested more than 200 levels"),
        ([reply("Two.", loss_scale=2.0)], "loss_scale must be 1"),
        ([reply([part("Two.", weight=0.5)])], "weight must be 1"),
        ([reply("Two.", train=True, weight=0)], "weight and train contradict"),
        ([reply("Two.", train_detail=ranges((0, 1, False), (2, 3, True)))], "only a part"),
        ([reply("Two.", training_detail=ranges((0, 1, True)))], "only a part"),
        ([reply("Two.", train_detail=[{"train": True}])], "must list objects"),
        ([reply([part("Hm.", train=False), part("Two.")])], "only a part"),
        ([reply("Two.", reasoning_content=[part("Hm.", train=False)])], "only a part"),
        ([reply("<think>Hm.</think>", loss=False), reply("Two.")], "only a part"),
        ([reply("So.", loss=False), {"role": "tool_call", "content": CALL}], "only a part"),
        ([reply("Two."), {**user("So?"), "train": True}], "'user' is marked to be learnt"),
        ([reply("Two."), user([part("So?", train=True)])], "'user' is marked to be learnt"),
        ([{**user("This?"), "images": ["aGk="]}], "has 'images', and this command learns text"),
        ([{"role": "assistant", "audio": {"id": "audio_1"}}], "has 'audio'"),
        ([{**user("This?"), "attachments": [{"file_id": "f"}]}], "has 'attachments'"),
        ([user([{"type": "input_audio", "input_audio": {"data": "aGk="}}])], "must hold text"),
        ([user([{"type": "file", "file": {"file_id": "f"}}])], "must hold text"),
        ([user([{"type": "image_url", "value": "cat.png"}])], "must hold text"),
        ([user([{"text": "This?", "image": "cat.png"}])], "must hold text"),
    ],
)
def test_what_would_change_the_meaning_stops_the_run(messages, cause):
    with pytest.raises(GaudiError, match=f"a.jsonl, line 1: .*{cause}"):
        read(chat_with(*messages))


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ([reply(refusal="No way.")], [reply("No way.")]),
        ([reply([{"type": "refusal", "refusal": "No way."}])], [reply("No way.")]),
        ([reply("Two.", refusal=None, audio=None, images=[])], [reply("Two.")]),
        (
            [reply("Two.", reasoning_content=[part("H"), part("m.")])],
            [reply("Two.", thinking="Hm.")],
        ),
        ([{**user("So?"), "weight": 1, "loss": True, "train": False}], [user("So?")]),
        (
            [{"role": "tool", "content": "4", "tool_name": "spin"}],
            [{"role": "tool", "content": "4", "name": "spin"}],
        ),
        (
            [reply("So."), *[{"role": "tool_call", "content": CALL}] * 2],
            [reply("So.", tool_calls=[call(), call()])],
        ),
        (
            [{"role": "tool_call", "content": CALL, **mark} for mark in ({"loss": False}, {})],
            [reply(tool_calls=[call(), call()], weight=0)],
        ),
        ([{"role": "tool_response", "content": "4"}], [{"role": "tool", "content": "4"}]),
        ([reply("Tw", loss_scale=1), reply("o.", loss=True)], [reply("Two.", weight=1)]),
    ],
)
def test_another_tools_form_is_the_same_chat(given, plain):
    assert read(chat_with(*given)) == read(chat_with(*plain))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(("mark", "values"), [("train", (False, True)), ("weight", (0, 70))])
def test_a_record_that_is_marked_off_is_not_learnt(mark, values, name):
    records = ({"instruction": "?", "output": str(value), mark: value} for value in values)
    ((messages, _, _),) = read(*records, name=name)
    assert messages[1]["content"] == str(values[1])
    texts = Data([write(*({"text": str(v), mark: v} for v in values), name=name)], Columns())
    assert [text.parts for text in texts] == [[str(values[1])]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"label": False}, "a bad one"),
        ({"kto_tag": 0}, "a bad one"),
        ({"images": ["cat.png"]}, "learns text alone"),
        ({"history": [["Hi", "Hello"]]}, "holds earlier turns"),
        ({"loss_weight": 0.5}, "the record's loss_weight must be 1"),
    ],
)
def test_a_pair_that_would_teach_something_else_is_refused(columns, cause, name):
    with pytest.raises(GaudiError, match=f"{name}, .*{cause}"):
        read({"prompt": "1?", "completion": "2", **columns}, name=name)


@needs_templates
def test_a_records_own_variables_reach_the_template():
    tokenizer, chat = tokenizer_with(template("qwen3")), [user("1?"), reply("One.")]
    off = {"enable_thinking": False}
    prompt = tokenizer.apply_chat_template(
        chat[:1], add_generation_prompt=True, tokenize=False, **off
    )
    found = prompts_and_replies(tokenizer, chat, chat_template_kwargs=off)
    assert found == [(prompt, "One.<|im_end|>\n")]
