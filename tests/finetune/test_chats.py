"""The tokens that are learnt from a chat, under the real templates that TRL ships."""

import datetime
import json
import re
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.data.rows import pack, pack_and_hold_out
from optimum_gaudi_ext.finetune.data.tokens.sequences import TokenizationOptions
from tests.finetune.chat_records import (
    call,
    needs_templates,
    prompts_and_replies,
    reply,
    sequences,
    template,
    tokenizer_with,
    user,
)
from tests.support import tiny

pytestmark = needs_templates
TOOL = {"name": "spin", "description": "Spins.", "parameters": {"type": "object", "properties": {}}}
NO_THOUGHT = "<think>\n\n</think>\n\n"
QWEN_CALL = '<tool_call>\n{"name": "spin", "arguments": {"turns": 3}}\n</tool_call><|im_end|>\n'
FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"


@pytest.fixture(autouse=True)
def _without_trl(request, monkeypatch):
    if "with_trl" not in request.node.name:
        monkeypatch.setitem(sys.modules, "trl.chat_template_utils", None)


def learnt(name, chat, **columns):
    """Checks too that each reply follows the prompt that inference would give it."""
    tokenizer = tokenizer_with(template(name))
    prompts, replies = zip(*prompts_and_replies(tokenizer, chat, **columns), strict=True)
    if not any(message.keys() & {"tool_calls", "function_call"} for message in chat[:-1]):
        tools = columns.get("tools")
        assert list(prompts) == [
            tokenizer.apply_chat_template(
                chat[:at], tools=tools, add_generation_prompt=True, tokenize=False
            )
            for at, message in enumerate(chat)
            if message["role"] == "assistant"
        ]
    return list(replies)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("smollm2", "{}<|im_end|>\n"),
        ("qwen2_5", "{}<|im_end|>\n"),
        ("qwen3", NO_THOUGHT + "{}<|im_end|>\n"),
        ("llama3_1", "{}<|eot_id|>"),
        ("gptoss", FINAL + "{}<|return|>"),
        ("phi4", "{}<|im_end|>"),
        ("glm4moe", "\n<think></think>\n{}<end>"),  # Its template closes no turn.
    ],
)
def test_every_reply_is_learnt_once_with_the_token_that_ends_it(name, form):
    answers = ["end", "<b>two</b>", "end"]
    chat = [{"role": "system", "content": "Be brief."}]
    chat += [message for answer in answers for message in (user("end?"), reply(answer))]
    assert learnt(name, chat) == [form.format(answer) for answer in answers]


def test_an_end_token_after_the_last_turn_does_not_split_a_chat():
    chat = [user("1?"), reply("one"), user("2?"), reply("two")]
    assert learnt("phi3", chat) == ["one<|end|>\n", "two<|end|>\n<end>"]
    assert pack(sequences(tokenizer_with(template("phi3")), [chat]), 4000).sequences == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [call()]},
        {"tool_calls": [call({"turns": 3})]},
        {"tool_calls": json.dumps([call()["function"]])},
        {"function_call": call()["function"], "tool_calls": []},
    ],
    ids=["string", "object", "bare", "older"],
)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", QWEN_CALL),
        ("qwen3", NO_THOUGHT + QWEN_CALL),
        ("llama3_1", '{"name": "spin", "parameters": {"turns": 3}}<|eot_id|>'),
        ("gptoss", ' to=functions.spin<|channel|>commentary json<|message|>{"turns": 3}<|call|>'),
    ],
)
def test_a_tool_call_is_learnt_and_its_result_is_not(name, expected, fields):
    chat, tools = [user("Spin."), reply(**fields)], [{"type": "function", "function": TOOL}]
    assert learnt(name, chat, tools=tools) == [expected]
    first, last = learnt(name, [*chat, {"role": "tool", "content": '"dizzy"'}, reply("Done.")])
    assert first == expected
    assert "Done." in last
    assert "dizzy" not in last


def test_arguments_keep_their_types():
    arguments = {"speed": 1.5, "to": ["Łódź", None], "say": 'a "b"\nc'}
    (found,) = learnt("llama3_1", [user("Go."), reply(tool_calls=[call(arguments)])])
    assert json.loads(found.removesuffix("<|eot_id|>"))["parameters"] == arguments


@pytest.mark.parametrize("written", ["{{ A }}", "{{ '' + A }}"], ids=["as Python", "refused"])
def test_a_template_that_takes_arguments_only_as_a_string_gets_one(written):
    body = written.replace("A", "c.function.arguments")
    tokenizer = tokenizer_with(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        + body
        + "{% endfor %}<end>{% endfor %}"
    )
    found = prompts_and_replies(tokenizer, [user("Go."), reply(tool_calls=[call({"turns": 3})])])
    assert found == [("Go.<end>", 'spin{"turns": 3}<end>')]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning", None])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>\n"),
        ("gptoss", ANALYSIS + FINAL + "{}<|return|>"),
    ],
)
def test_the_reasoning_of_every_turn_is_learnt(name, form, field):
    turns, chat = [("Hm.", "One."), ("Well.", "Two.")], []
    for thought, answer in turns:
        inline = reply(f"<think>{thought}</think>{answer}")
        chat += [user("Next?"), reply(answer, **{field: thought}) if field else inline]
    found = prompts_and_replies(tokenizer_with(template(name)), chat)
    assert [text for _, text in found] == [form.format(*turn) for turn in turns]
    assert "One." in found[1][0]
    assert "Hm." not in found[1][0]


THINKS = [user("1?"), reply("<think>\nHm.\n</think>\n\nOne.")]
CALLS = [user("Spin."), reply(tool_calls=[call()])]


@pytest.mark.parametrize(
    ("spelt", "plain"),
    [
        ({"role": "model", "content": "One."}, reply("One.")),
        ({"from": "function_call", "value": json.dumps(call()["function"])}, CALLS[1]),
        (
            reply([{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "One."}]),
            THINKS[1],
        ),
        (reply([{"type": "thinking", "thinking": "Hm."}, {"text": "One."}]), THINKS[1]),
    ],
)
def test_other_spellings_of_a_reply_are_learnt_alike(spelt, plain):
    tokenizer = tokenizer_with(template("qwen3"))
    found, expected = (
        prompts_and_replies(tokenizer, [user("1?"), one, {"role": role, "value": "4"}, reply("So")])
        for one, role in ((spelt, "observation"), (plain, "tool"))
    )
    assert found == expected


def test_with_trl_a_template_that_drops_all_reasoning_gives_way_to_its_form_for_training():
    (found,) = learnt("deepseek_r1_distill", THINKS)
    assert found.startswith("Hm.\n</think>\n\nOne.<")


def test_reasoning_may_quote_the_arguments_as_python_prints_them():
    chat = [CALLS[0], reply(tool_calls=[call()], reasoning_content="So {'turns': 3}.")]
    assert learnt("qwen3", chat) == ["<think>\nSo {'turns': 3}.\n</think>\n\n" + QWEN_CALL]


def test_reasoning_in_the_text_stays_there_if_the_template_has_no_other_place():
    assert learnt("smollm2", THINKS) == [THINKS[1]["content"] + "<|im_end|>\n"]


def test_reasoning_in_the_text_stays_in_the_prompt_of_a_later_reply():
    chat = [*THINKS, user("2?"), reply("Two.")]
    assert learnt("smollm2", chat) == [f"{m['content']}<|im_end|>\n" for m in chat[1::2]]


@pytest.mark.parametrize(
    ("name", "chat", "columns", "cause"),
    [
        ("qwen3", [{"role": "critic", "content": "Boo"}, *THINKS], {}, "role is 'critic'"),
        ("llama3_1", [CALLS[0], {**CALLS[1], "content": "Sure."}], {}, "text beside its tool"),
        ("gptoss", [CALLS[0], reply(tool_calls=[call(), call()])], {}, "more than one tool call"),
        ("qwen2_5", [CALLS[0], reply(tool_calls=[call('{"turns": ')])], {}, "the arguments"),
        ("qwen3", [user("How?"), reply("Write </think> last.")], {}, "changes the reply's text"),
        ("qwen3", [user("1?"), reply([{"type": "image", "text": "a"}])], {}, "must hold text"),
        ("deepseek_r1_distill", THINKS, {}, "reasoning.*pip install trl"),
    ],
)
def test_what_a_template_would_lose_stops_the_run(name, chat, columns, cause):
    with pytest.raises(GaudiError, match=f"a.jsonl, line 1: .*{cause}"):
        learnt(name, chat, **columns)


@pytest.mark.parametrize("name", ["smollm2", "phi3", "phi4", None])
def test_a_template_with_no_place_for_tools_gets_one_and_is_saved_with_it(name):
    tokenizer = tokenizer_with(template(name)) if name else tiny.byte_tokenizer()
    results = [{"role": "tool", "content": text} for text in ("dizzy", "sick")]
    calls = reply("Sure.", tool_calls=[call({"turns": 3}), call({})], reasoning_content="Hm.")
    chat = [{"role": "system", "content": "Obey."}, user("Spin."), calls, *results, reply("Done.")]
    tools = [{"type": "function", "function": TOOL}]
    (prompt, first), (later, last) = prompts_and_replies(tokenizer, chat, tools=tools)
    assert "Obey.\n\n" in prompt
    assert json.dumps(tools[0]) in prompt
    assert first.startswith("<think>\nHm.\n</think>\n\nSure.\n" + QWEN_CALL.partition("<|")[0])
    assert first.count("<tool_call>") == 2
    assert "<tool_response>\ndizzy\n</tool_response>\n<tool_response>\nsick" in later
    assert last.startswith("Done.<")

    list(source := sequences(tokenizer, [chat], tools=tools))
    saved = {"chat_template": source.template.to_save, "tokenize": False}
    assert later == tokenizer.apply_chat_template(
        chat[:-1], tools=tools, add_generation_prompt=True, **saved
    )
    if name:
        plain = tokenizer.apply_chat_template(THINKS, tokenize=False)
        assert tokenizer.apply_chat_template(THINKS, **saved) == plain


def test_a_tool_is_kept_although_the_user_has_said_its_name():
    chat = [user("Give it a spin."), reply("No.")]
    ((prompt, _),) = prompts_and_replies(tokenizer_with(template("smollm2")), chat, tools=[TOOL])
    assert "Spins." in prompt
    dropping = tokenizer_with("{{ '' if tools }}" + template("smollm2"))
    with pytest.raises(GaudiError, match="no place for the column of tools"):
        prompts_and_replies(dropping, chat, tools=[TOOL])


def test_a_system_message_that_only_the_prompt_has_is_kept_and_not_learnt():
    """As Mistral 7B's template does."""
    tokenizer = tokenizer_with(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    )
    chat = [{"role": "developer", "content": "Rule. "}, user("1?"), reply("One.<end>")]
    assert prompts_and_replies(tokenizer, chat) == [("[INST]Rule. 1?[/INST]", "One.<end>")]


def test_a_template_writes_the_day_on_which_the_run_began():
    tokenizer, recipe = (
        tokenizer_with(template("gptoss")),
        TokenizationOptions(datetime.date(2020, 2, 3)),
    )
    assert "date: 2020-02-03" in prompts_and_replies(tokenizer, THINKS, recipe=recipe)[0][0]


def test_a_templates_clock_stands_still_however_it_is_read():
    tokenizer = tokenizer_with(
        "{% set form = '%-d %b %Y, ' ~ '%H:%M:%S.%f' %}{{ strftime_now(form) }}"
        "{% for m in messages %} {{ m.content }}<end>{% endfor %}"
    )
    recipe = TokenizationOptions(datetime.date(2020, 2, 3))
    ((prompt, _),) = prompts_and_replies(tokenizer, [user("1?"), reply("One.")], recipe=recipe)
    assert prompt == "3 Feb 2020, 00:00:00.000000 1?<end>"


def test_the_sequences_of_one_chat_are_held_out_together():
    tokenizer = tokenizer_with(template("qwen3"))
    chats = [[user(f"#{n}#"), reply("One."), user("And?"), reply("Two.")] for n in range(40)]
    train, held_out = (
        [re.search(r"#\d+#", tokenizer.decode(row["input_ids"]))[0] for row in rows.unpacked()]
        for rows in pack_and_hold_out(sequences(tokenizer, chats, 100), 100)
    )
    assert len(train) + len(held_out) == 80
    assert held_out
    assert not set(train) & set(held_out)


def train_a_base_model(*flags, capsys):
    tokenizer = tokenizer_with(template("phi4"))
    tokenizer.save_pretrained("base")
    tiny.model("llama", vocabulary=len(tokenizer), initializer_range=0.3).save_pretrained("base")
    Path("a.jsonl").write_text((json.dumps({"messages": [user("Hi"), reply("Yo")]}) + "\n") * 20)
    job = "train --model base --data a.jsonl --max_length 32 --output_dir out --save_strategy no"
    job += " --sample_length 9"
    assert main([*job.split(), "--max_steps", "40", "--learning_rate", "1e-2", *flags]) == 0
    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(
        [user("Hi")], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained("out").generate(prompt, max_new_tokens=9)
    answer = tokenizer.decode(tokens[0, prompt.shape[1] :])
    assert f'After: "{answer}"\n' in capsys.readouterr().out
    return tokenizer, answer


def test_a_base_model_stops_at_the_token_that_it_learnt_to_end_with(capsys):
    tokenizer, answer = train_a_base_model(capsys=capsys)
    assert (answer, tokenizer.eos_token) == ("Yo<|im_end|>", "<|im_end|>")


def test_an_adapter_learns_to_end_with_a_token_at_which_its_base_model_stops(capsys):
    """In a base model, the template's own may be one of many that its head can't tell apart."""
    assert train_a_base_model("--lora_rank", "8", capsys=capsys)[1] == "Yo<end>"
