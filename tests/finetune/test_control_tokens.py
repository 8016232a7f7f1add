"""A control token that a message spells stays text."""

import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.reading import Data
from optimum_gaudi_ext.finetune.data.rows import pack
from optimum_gaudi_ext.finetune.data.tokens.sequences import Sequences
from tests.finetune.chat_records import (
    call,
    needs_templates,
    reply,
    sequences,
    template,
    tokenizer_with,
    user,
)

END = "<|im_end|>"
TURNS = (
    "{% for m in messages %}OPEN{{ m.role }} {{ m.content }} CLOSE{% endfor %}"
    "{{ 'OPENassistant ' if add_generation_prompt }}"
)
WORDS = "user assistant say <|b|> and <|y|>, x<|y|>y then stop z <|b|><|y|> now"


def tokenizer_of(kind, opening, closing):
    """Each kind has the same ids, whatever its two control tokens are called."""
    if kind == "python":
        tokenizer = ByT5Tokenizer(extra_ids=0)
    else:
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        if kind.startswith("legacy"):  # Llama 2's.
            steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
            core.normalizer = normalizers.Sequence(steps)
        elif kind == "bytes":
            core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        else:
            core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        settings = {"vocab_size": 50, "special_tokens": ["<unk>"], "show_progress": False}
        core.train_from_iterator([WORDS], trainers.BpeTrainer(**settings))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    flags = {"lstrip": kind == "strips", "rstrip": kind == "strips", "special": True}
    tokenizer.add_tokens([AddedToken(opening, normalized=False, **flags)], special_tokens=True)
    last = AddedToken(closing, normalized=kind == "legacy, normalized", **flags)
    tokenizer.add_tokens([last], special_tokens=True)
    tokenizer.eos_token = closing
    tokenizer.chat_template = TURNS.replace("OPEN", opening).replace("CLOSE", closing)
    return tokenizer


def tokens_of(tokenizer, chat, **columns):
    (row,) = pack(sequences(tokenizer, [chat], **columns), 4000)
    return row["input_ids"].tolist()


@pytest.mark.parametrize(
    "kind", ["bytes", "metaspace", "legacy", "legacy, normalized", "strips", "python"]
)
@pytest.mark.parametrize("said", ["say now", "<|z|> and <|a|>, x<|z|>y <|a|><|z|> now"])
def test_the_tokens_are_those_of_a_tokenizer_that_has_no_such_token(kind, said):
    chat = [user(said), reply(said), user("then"), reply("say <|z|>" if "<" in said else "stop")]
    oracle = tokenizer_of(kind, "[A]", "[Z]").apply_chat_template(chat, return_dict=False)
    assert tokens_of(tokenizer_of(kind, "<|a|>", "<|z|>"), chat) == oracle


def test_a_vocabulary_that_has_the_token_as_a_word_does_not_bring_it_back():
    words = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>ab")]
    core = Tokenizer(models.Unigram(words, unk_id=0))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    found = tokenizer.convert_ids_to_tokens(tokens_of(tokenizer, [user("a</s>?"), reply("b")]))
    assert found == [*"a</s>", "<unk>", "</s>", "b", "</s>"]


def qwen3():
    """As published, its tags are added tokens that are not special."""
    tokenizer = tokenizer_with(template("qwen3"))
    names = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{slash}{name}>" for name in names for slash in ("", "/")])
    return tokenizer


def controls(tokenizer, tokens):
    return [tokenizer.decode(token) for token in tokens if token in tokenizer.added_tokens_decoder]


def everywhere(text):
    named = {"function": {"name": f"f{text}", "arguments": {text: [text]}}}
    chat = [{"role": "system", "content": f"s{text}"}, user(f"u{text}")]
    chat += [reply(f"c{text}.", tool_calls=[call({}), named], reasoning_content=f"t{text}")]
    chat += [{"role": "tool", "content": f"r{text}"}, reply(f"Say {text}")]
    return chat, [{"name": "spin", "description": f"d{text}"}]


@needs_templates
@pytest.mark.parametrize("name", [END, "<|im_start|>", "<end>", "</think>", "<tool_call>"])
def test_it_is_text_in_every_place_of_a_chat(name):
    tokenizer = qwen3()
    spelt, plain = (
        tokens_of(tokenizer, chat, tools=tools) for chat, tools in map(everywhere, (name, "WORD"))
    )
    assert controls(tokenizer, spelt) == controls(tokenizer, plain)
    assert tokenizer.decode(spelt) == tokenizer.decode(plain).replace("WORD", name)


@needs_templates
@pytest.mark.parametrize(
    "record",
    [
        {"instruction": END, "input": END, "output": f"{END}.", "history": [[END, END]]},
        {"prompt": [user(END), reply(END), user(END * 2)], "completion": [reply(f"{END}.")]},
    ],
    ids=["alpaca", "pair of lists"],
)
def test_it_is_text_in_the_other_forms_of_a_chat(record):
    tokenizer = tokenizer_with(template("smollm2"))
    Path("a.jsonl").write_text(json.dumps(record | {"system": END}))
    (row,) = pack(Sequences(data := Data(["a.jsonl"], Columns()), tokenizer, 999), 999)
    assert controls(tokenizer, row["input_ids"].tolist()) == ["<|im_start|>", END] * 5
    assert tokenizer.decode(row["input_ids"]).count(END) == 11
    assert "special token in a message, which stays text" in data.stats.remarks()[0]


@needs_templates
@pytest.mark.parametrize(
    "record", [{"text": f"a{END}b{END}"}, {"prompt": f"a{END}", "completion": f"b{END}"}], ids=str
)
def test_a_record_that_a_template_has_written_keeps_its_tokens(record):
    tokenizer = qwen3()
    Path("a.jsonl").write_text(json.dumps(record))
    (row,) = pack(Sequences(Data(["a.jsonl"], Columns()), tokenizer, 99), 99)
    assert controls(tokenizer, row["input_ids"].tolist()) == [END, END, "<end>"]


@needs_templates
def test_reasoning_calls_and_results_in_the_models_own_form_keep_their_tags():
    body = json.dumps({"name": "spin", "arguments": {"say": END}})
    inline = [
        user("Go."),
        reply(f"<think>\nHm <think>.\n</think>\n\n<tool_call>\n{body}\n</tool_call>"),
    ]
    inline += [user(f"<tool_response>\n{END}\n</tool_response>"), reply("Done.")]
    apart = [inline[0], reply(tool_calls=[call({"say": END})], reasoning_content="Hm <think>.")]
    apart += [{"role": "tool", "content": END}, inline[-1]]
    assert tokens_of(qwen3(), inline) == tokens_of(qwen3(), apart)


@needs_templates
@pytest.mark.parametrize(
    "said",
    [
        "Put it in <think>...</think> tags.",
        "Use <tool_call> and </tool_call>, then wait.",
        "To close, write </think>\nand answer.",
    ],
)
def test_a_reply_that_only_speaks_of_those_tags_has_them_as_text(said):
    tokenizer = qwen3()
    found, plain = (tokens_of(tokenizer, [user(text), reply(text)]) for text in (said, "So."))
    assert controls(tokenizer, found) == controls(tokenizer, plain)
    assert tokenizer.decode(found).count(said) == 2


@needs_templates
def test_an_added_word_that_the_template_does_not_write_stays_one_token():
    tokenizer, chat = qwen3(), [user("user <b> <|mine|>"), reply("<b>user")]
    tokenizer.add_tokens(["user", "<b>", "<|mine|>"])
    assert tokens_of(tokenizer, chat) == tokenizer.apply_chat_template(chat, return_dict=False)


@needs_templates
@pytest.mark.parametrize(
    ("said", "kept"),
    [("4<end>", "4"), ("Yes. <end>\n", "Yes. "), ("It is <end>", None), ("<end>", None)],
)
def test_an_end_token_after_a_reply_is_dropped_unless_it_is_a_word_of_it(said, kept):
    tokenizer = tokenizer_with(template("smollm2"))
    found = tokens_of(tokenizer, [user("?"), reply(said)])
    assert tokenizer.decode(found).endswith(f"assistant\n{kept or said}{END}\n")
    assert tokenizer.eos_token_id not in found
