"""Data means what its author meant: its sides, its cost, its length, and all of that at once."""

import json
import os
import random
import re
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.cli.flags import parse
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.data.reading import open_data
from optimum_gaudi_ext.finetune.data.tokens.chat_template import ChatTemplate
from optimum_gaudi_ext.finetune.data.tokens.sequences import TokenizationOptions
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.tokenization import Tokenization
from tests.cli.train_jobs import interrupt, losses
from tests.finetune.chat_records import (
    needs_templates,
    prompts_and_replies,
    reply,
    sequences,
    template,
    tokenizer_with,
    user,
)
from tests.finetune.test_formats import write
from tests.support import tiny
from tests.training.test_stored_files import SECOND_JOB, SECOND_RELEASE

FUZZING = pytest.mark.long(reason="tokenises 56 more random data sets, with real templates")


def save_model(tokenizer=None, positions=32_768):
    tokenizer = tokenizer or tiny.byte_tokenizer()
    tokenizer.save_pretrained("model")
    model = tiny.model("llama", vocabulary=len(tokenizer), max_position_embeddings=positions)
    model.save_pretrained("model")
    return tokenizer


def corpus_of(*flags, data="a.jsonl"):
    job = parse(["--preview", "--data", data, *flags]).job
    return Tokenization(job, open_data(job), LanguageModel("model", job.max_length)).corpus()


def texts(rows, tokenizer, key="input_ids"):
    return [tokenizer.decode(row[key][row[key] >= 0]) for row in rows.unpacked()]


def pair(prompt, completion="b"):
    return {"prompt": prompt, "completion": completion}


@pytest.mark.parametrize(
    "copies",
    [[10] * 10, [3] * 2000, [500] + [1] * 100, [400, 400], [2, 1]],
    ids=["10 of 10", "more than 64 rows", "one is most of it", "two", "three"],
)
def test_equal_records_go_to_one_side_however_they_are_written(copies):
    def spelt(text, way):
        forms = [{"text": text}, {"text": f"{text}<end>\n", "id": 1}, pair(text[:2], text[2:])]
        return forms[way % 3]

    tokenizer = save_model()
    said = [(f"n{n:04}", way) for n, count in enumerate(copies) for way in range(count)]
    random.Random(0).shuffle(said)
    write(*(spelt(*one) for one in said))
    corpus = corpus_of("--max_length", "8")
    trained, held_out = (texts(rows, tokenizer) for rows in (corpus.rows, corpus.held_out))
    assert not {*trained} & {*held_out}
    assert sorted(trained + held_out) == sorted(f"{text}<end>" for text, _ in said)
    assert 0 < len(held_out) <= max(min(len(said) // 10, 64 * 8 // 6), min(copies))


def test_no_piece_of_a_repeated_long_text_is_on_both_sides():
    tokenizer = save_model()
    write(*[{"text": " ".join(map(str, range(400)))}] * 3)
    corpus = corpus_of("--max_length", "16")
    assert not {*texts(corpus.rows, tokenizer)} & {*texts(corpus.held_out, tokenizer)}


def test_data_with_one_distinct_record_says_that_nothing_is_held_out():
    save_model()
    write(*[pair("a")] * 5)
    corpus = corpus_of()
    assert (corpus.rows.sequences, corpus.held_out.sequences) == (4, 1)
    assert "All records are equal, so the held-out one is trained on too" in corpus.summary


@pytest.mark.parametrize("shared", [0, 3, 20])
def test_evaluation_data_that_repeats_the_training_data_is_reported(shared, capsys):
    save_model()
    write(*(pair(f"{n}?") for n in range(20)), {"text": "fifteen letters."})
    others = [pair(f"{n}?") for n in range(20 - shared, 20)] + [pair("new")]
    write(*others, name="b.csv")
    write({"text": "another fifteen."}, name="c.jsonl")  # Only its last piece is the same.
    flags = ["--eval_data", "b.csv", "c.jsonl"]
    reports = [corpus_of(*flags, "--max_length", "16").summary]
    for more in ([], ["--model", "model"]):
        assert main(["train", "--preview", "--data", "a.jsonl", *flags, *more]) == 0
        reports.append(capsys.readouterr().out)
    expected = [(str(shared), str(21 - shared))] if shared else []
    for report in reports:
        assert (
            re.findall(r"(\d+) records? found in --eval_data too.*line (\d+)", report) == expected
        )


@pytest.mark.parametrize("start", [1001, 5000], ids=["an excerpt", "only the same heading"])
def test_an_excerpt_of_a_long_text_is_reported_too(start):
    save_model()
    heading, numbers = "The same opening words stand at the top of both files.", range(6000)
    Path("a.txt").write_text(f"{heading} {list(numbers[:2000])}")
    Path("b.txt").write_text(f"{heading} {list(numbers[start : start + 150])}")
    summary = corpus_of("--eval_data", "b.txt", "--max_length", "256", data="a.txt").summary
    assert ("1 record found in --eval_data too" in summary) == (start == 1001)


def long_chat(thought=""):
    chat = []
    for n in range(50):
        chat += [user(f"q{n}?"), reply(f"a{n}.", reasoning_content=thought and f"t{n}.{thought}")]
    return chat


@needs_templates
@pytest.mark.parametrize(
    ("name", "thought"),
    [
        *[("qwen3", ""), ("qwen3", "Hm."), ("qwen3", "Hm." * 60)],
        *[("gptoss", "Hm."), ("glm4moe", "Hm."), ("smollm2 with LoRA", "")],
    ],
    ids=lambda value: value[:20],
)
def test_a_long_chat_costs_at_most_three_times_its_length(name, thought):
    tokenizer, chat = tokenizer_with(template(name.split()[0])), long_chat(thought)
    recipe = TokenizationOptions(stops=[0], is_adapter="LoRA" in name)
    length = len(tokenizer.apply_chat_template(chat, return_dict=False))
    if len(thought) > 3:  # Its text is no part of that length.
        length += 50 * len(f"<think>\nt00.{thought}\n</think>\n\n")
    assert sum(map(len, sequences(tokenizer, [chat], 30_000, recipe))) <= 3 * length
    found = prompts_and_replies(tokenizer, chat, length=30_000, recipe=recipe)
    expected = [[f"t{n}."] * bool(thought) + [f"a{n}."] for n in range(50)]
    assert [re.findall(r"[qta]\d+[.?]", learnt) for _, learnt in found] == expected
    for n, (context, _) in enumerate(found):
        said = [message["content"] for message in chat[: 2 * n + 1]]
        assert re.findall(r"[qa]\d+[.?]", context) == said


@needs_templates
def test_a_reply_of_a_long_chat_sees_the_templates_history_and_then_the_replies_as_learnt():
    tokenizer, chat, exact = tokenizer_with(template("qwen3")), long_chat("Hm."), 0
    before = ""
    for n, (context, learnt) in enumerate(prompts_and_replies(tokenizer, chat, length=30_000)):
        options = {"add_generation_prompt": True, "tokenize": False}
        if context == tokenizer.apply_chat_template(chat[: 2 * n + 1], **options):
            exact += 1
        else:
            assert context == before + tokenizer.apply_chat_template([chat[2 * n]], **options)
        before = context + learnt
    assert 1 < exact < 50


@needs_templates
def test_joined_turns_never_push_a_reply_out_of_its_row():
    tokenizer, chat = tokenizer_with(template("qwen3")), long_chat("Hm." * 20)
    length = len(tokenizer.apply_chat_template(chat, return_dict=False))
    found = prompts_and_replies(tokenizer, chat, length=length)
    assert [text.partition("</think>")[2] for _, text in found] == [
        f"\n\na{n}.<|im_end|>\n" for n in range(50)
    ]


def reasoner(size):
    return {"messages": [user("?"), reply(f"<think>{'x' * size}</think>42")]}


@pytest.mark.parametrize("place", ["--data", "--eval_data", "a pipe"])
def test_an_answer_after_long_reasoning_is_learnt(place):
    tokenizer = save_model()
    write({"text": "word " * 9000}, reasoner(6000), pair("a"))
    write(pair("a"), name="b.jsonl")
    if place == "a pipe":
        os.mkfifo("pipe")
        content = Path("a.jsonl").read_bytes()
        threading.Thread(target=Path("pipe").write_bytes, args=[content], daemon=True).start()
    names = {"--data": "a.jsonl b.jsonl", "--eval_data": "b.jsonl a.jsonl"}
    data, eval_data = names.get(place, "pipe b.jsonl").split()
    corpus = corpus_of("--eval_data", eval_data, data=data)
    learnt = texts(corpus.held_out if place == "--eval_data" else corpus.rows, tokenizer, "labels")
    assert corpus.length == 6144
    assert f"<think>{'x' * 6000}</think>42<end>" in learnt
    assert sum(map(len, learnt)) == 44_999 + 6017 + 1 + 3 * len("<end>")


@pytest.mark.parametrize("record", [reasoner(600), pair("a" * 600), pair("a", "b" * 200_000)])
def test_a_record_past_the_models_limit_stops_the_run_unless_a_length_is_chosen(record, capsys):
    save_model(positions=512)
    write(pair("a"), pair("c"), record)
    for preview in ([], ["--preview"]):
        assert main(["train", "--model", "model", "--data", "a.jsonl", *preview]) == 2
        assert re.search("line 3: .* pass --max_length 512 to cut", capsys.readouterr().err)
    assert "--max_length must be" in corpus_of("--max_length", "512").summary


def test_a_chat_of_very_many_turns_is_refused_without_going_through_them(monkeypatch):
    save_model()
    write({"messages": [user("a"), reply("b")] * 5000})
    asked, usual = [], ChatTemplate.reply
    monkeypatch.setattr(ChatTemplate, "reply", lambda *given: asked.append(1) or usual(*given))
    with pytest.raises(GaudiError, match="longer than the 32,768 tokens"):
        corpus_of()
    assert len(asked) < 10


def test_one_huge_record_does_not_set_the_length_of_every_row_unasked():
    save_model()
    write(*(pair(f"{n}?") for n in range(200)), pair("a", "b" * 20_000))
    with pytest.raises(GaudiError, match=r"line 201: .*--max_length 20002 .*--max_length 128 "):
        corpus_of()


@pytest.mark.parametrize("kind", ["pair", "chat"])
def test_a_reply_of_very_long_tokens_is_not_cut_by_its_characters(kind):
    (tokenizer := tiny.byte_tokenizer()).add_tokens(["-" * 1000])
    save_model(tokenizer)
    answer = "-" * 200_000 + "42"
    write(pair("a", answer) if kind == "pair" else {"instruction": "a", "output": answer})
    corpus = corpus_of("--eval_data", write(pair("a"), name="b.jsonl"))
    assert texts(corpus.rows, tokenizer, "labels") == [answer + "<end>"]


JOB = "train --model model --data a.jsonl --output_dir new --sample_length 0 --report_to none"


def test_a_resume_from_a_stock_checkpoint_takes_the_length_that_the_data_needs(capsys):
    save_model()
    write(*({"instruction": f"{n}?", "output": "b" * 273} for n in range(10)))
    model = LanguageModel("model").load("auto")
    tiny.stock_trainer(model, max_steps=8, save_strategy="steps", save_steps=8).train()
    job = [*JOB.split(), "--resume_from_checkpoint", "out/checkpoint-8", "--max_steps", "9"]
    with pytest.warns(GaudiWarning) as heard:
        assert main([*job, "--ignore_data_skip"]) == 0
    output = capsys.readouterr().out
    assert "rows of up to 384" in output
    assert "cut short" not in output
    assert "0.1.0" not in " ".join(tiny.our_warnings(heard))


def test_a_resumed_run_cuts_only_what_it_has_cut_from_its_start(capsys):
    save_model()
    write(*(pair(f"{n}?", "b" * 20) for n in range(40)))
    job = [*JOB.split(), "--max_steps", "2", "--save_steps", "1"]
    interrupt([*job, "--max_length", "16"], after_step=1)
    shutil.copytree("new/checkpoint-1", "copy/checkpoint-1")
    job += ["--resume_from_checkpoint", "copy/checkpoint-1"]
    assert main([*job, "--output_dir", "same"]) == 0
    write(*(pair(f"{n}?", "c" * 300) for n in range(40)))
    assert main([*job, "--output_dir", "other"]) == 2
    assert "Pass --max_length 304 to keep their replies whole" in capsys.readouterr().err


def test_a_run_of_the_second_release_gets_its_own_split_again_if_its_rows_are_gone(capsys):
    shutil.copytree(SECOND_RELEASE / "train", ".", dirs_exist_ok=True)
    tiny.save_language_model("tiny")
    job = f"{SECOND_JOB} --output_dir outputs/full".split()
    (rows := Path("outputs/full/.gaudi-rows")).unlink()
    interrupt(job, after_step=9)
    rows.unlink()
    assert main(job) == 0  # Now from a checkpoint of today's.
    output = capsys.readouterr().out
    assert re.findall(r"Resuming after step (\d+)", output) == ["4", "8"]
    unbroken = json.loads(Path("unbroken.json").read_text())["held_out_loss_after"]["full"]
    assert losses(output)[-1] == pytest.approx(unbroken, abs=2e-4)


def test_such_a_run_is_refused_with_the_cause_if_its_tokens_are_others_now(capsys):
    shutil.copytree(SECOND_RELEASE / "train", ".", dirs_exist_ok=True)
    tiny.save_language_model("tiny")
    Path("outputs/full/.gaudi-rows").unlink()
    with Path("data.jsonl").open("a") as file:
        file.write(json.dumps(pair("new")))
    assert main(f"{SECOND_JOB} --output_dir outputs/full".split()) == 2
    assert "begun by release 0.2.0, and its .gaudi-rows is gone" in capsys.readouterr().err


def message_of(form, text, thought, is_learnt):
    """A reply as each tool's files have it."""
    inline = f"<think>\n{thought}\n</think>\n\n{text}" if thought else text
    parts = [{"type": "reasoning", "value": thought}] * bool(thought) + [{"value": text}]
    return {
        "openai": reply(text, reasoning_content=thought, weight=int(is_learnt), refusal=None),
        "ollama": reply(text, thinking=thought, images=None, training=is_learnt),
        "axolotl": {"from": "gpt", "value": inline, "train": is_learnt},
        "ms-swift": reply(inline, loss=is_learnt),
        "llama-factory": reply(parts, loss_weight=float(is_learnt)),
    }[form]


FORMS = ["openai", "ollama", "axolotl", "ms-swift", "llama-factory"]
TEMPLATES = ["qwen3", "gptoss", "llama3_1", "smollm2", "glm4moe", "phi3", "qwen3_5_think", "gemma3"]


@needs_templates
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=FUZZING) for seed in range(8, 64))]
)
def test_whatever_the_template_and_the_form_the_marked_replies_are_learnt_as_text_once(seed):
    generator, name = random.Random(seed), TEMPLATES[seed % len(TEMPLATES)]
    tokenizer = tokenizer_with(template(name))
    spelt = [*tokenizer.get_added_vocab(), "<|spare|>"]
    tokenizer.add_tokens(["<|spare|>"], special_tokens=True)
    save_model(tokenizer)
    records, expected, sizes = [], Counter(), 0

    def said(name, size=9):
        return f"#{name} {generator.choice(spelt)} <|spare|>{'x' * generator.randrange(size)}#"

    for n, count in enumerate([1, 1, 1, 2, 2, 3, 5, 16]):
        turns = [
            (
                said(f"q{n}.{turn}"),
                said(f"a{n}.{turn}"),
                said(f"t{n}.{turn}", 6000 if n < 2 else 40) * generator.randrange(2),
                turn == count - 1 or generator.random() < 0.7,
            )
            for turn in range(count)
        ]
        for form in generator.choices(FORMS, k=generator.randint(1, 3)):
            chat = [one for turn in turns for one in (user(turn[0]), message_of(form, *turn[1:]))]
            records.append({"messages": chat})
            expected.update(text for turn in turns if turn[3] for text in turn[1:3] if text)
            plain = [one for turn in turns for one in (user(turn[0]), reply(turn[1]))]
            sizes += len(tokenizer.apply_chat_template(plain, tokenize=False))
            sizes += sum(len(turn[2] and f"<think>\n{turn[2]}\n</think>\n\n") for turn in turns)
    generator.shuffle(records)
    write(*records)

    corpus = corpus_of(*["--lora_rank", "2"] * generator.randrange(2))
    sides = (corpus.rows, corpus.held_out)
    learnt = [text for rows in sides for text in texts(rows, tokenizer, "labels")]
    assert Counter(re.findall("#[^#]*#", "".join(learnt))) == expected
    spare = tokenizer.convert_tokens_to_ids("<|spare|>")
    assert not any(spare in row["input_ids"] for rows in sides for row in rows)
    trained, held_out = ({*re.findall(r"#q(\d+)", str(texts(rows, tokenizer)))} for rows in sides)
    assert not trained & held_out
    assert sum(rows.tokens for rows in sides) <= 3 * sizes
