"""From records to rows of tokens."""

import itertools
import json
import random
import tracemalloc
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.finetune.data.columns import Columns
from optimum_gaudi_ext.finetune.data.reading import Data
from optimum_gaudi_ext.finetune.data.rows import pack, pack_and_hold_out
from optimum_gaudi_ext.finetune.data.tokens import sequences
from optimum_gaudi_ext.finetune.data.tokens.sequences import Sequences
from optimum_gaudi_ext.finetune.data.tokens.spool import Spool
from tests.support import tiny

TURNS = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<a>{% else %}LAST{% endif %}"
CHAT = [
    {"role": role, "content": content}
    for role, content in [
        *[("system", "rules"), ("user", "yes?"), ("assistant", "yes")],
        *[("user", "more"), ("assistant", "no")],
    ]
]


def data(*records):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Data(["a.jsonl"], Columns())


def shown(rows, tokenizer):
    """Each sequence, with a _ for each token that is not learnt; then each in full."""
    rows = rows.unpacked()
    learnt = [
        "".join("_" if label == -100 else tokenizer.decode([label]) for label in row["labels"])
        for row in rows
    ]
    return learnt, [tokenizer.decode(row["input_ids"]) for row in rows]


@pytest.mark.parametrize("size", range(170, 180))
def test_each_token_of_a_long_text_is_a_target_once(size, monkeypatch):
    monkeypatch.setattr(sequences, "_PIECE_CHARACTERS", 7)
    monkeypatch.setattr(sequences, "_BATCH_CHARACTERS", 200)
    tokenizer, text = tiny.byte_tokenizer(), ("a few short words\n" * 9 + "unbroken" * 3)[:size]
    Path("a.txt").write_text(text)
    source = Data(["a.txt"], Columns())
    learnt, whole = shown(pack(Sequences(source, tokenizer, 9), 9), tokenizer)
    assert "".join(piece.removeprefix("_") for piece in learnt) == text[1:] + "<end>"
    assert [piece[0] for piece in whole] == list(text[::8])
    assert source.stats.remarks() == [
        "1 record split at --max_length, with nothing lost (first: a.txt)."
    ]


@pytest.mark.parametrize("length", [8, 128], ids=["64 rows", "a tenth"])
def test_the_held_out_records_come_from_across_the_data(length):
    def split():
        rows = pack_and_hold_out(Sequences(data(*records), tokenizer, length), length)
        return [shown(part, tokenizer)[1] for part in rows]

    tokenizer = tiny.byte_tokenizer()
    texts = [f"g{n:04}" for n in range(1000)] + [f"o{n:04}" for n in range(80)]
    records = [{"text": text} for text in texts]
    train, held_out = split()
    assert sorted(train + held_out) == [text + "<end>" for text in texts]
    assert len(held_out) == min(108, 64 * length // 6)
    assert 64 <= sum(text[0] == "o" for text in train) < 80
    assert {text[2] for text in held_out} == set("0123456789")
    assert split() == [train, held_out]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "ab"},
        {"text": "<s>ab</s>"},
        {"text": "\n<s>ab</s>\n"},
        {"prompt": "<s>a", "completion": "b</s>\n"},
        {"prompt": "<s>a", "completion": "b"},
    ],
    ids=str,
)
def test_a_record_has_one_opening_token_and_one_end_token(record):
    core = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "\n": 4}, []))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    (row,) = pack(Sequences(data(record), tokenizer, 8), 8)
    assert row["input_ids"].tolist() == [0, 2, 3, 1]
    assert row["labels"].tolist() == [-100, 2 if "text" in record else -100, 3, 1]


def test_packing_keeps_each_record_whole_and_fills_the_rows():
    tokenizer, generator = tiny.byte_tokenizer(), random.Random(0)
    texts = [str(n).ljust(generator.randint(4, 40), "x") for n in range(800)] + ["twice"] * 2
    rows = pack(Sequences(data(*({"text": text} for text in texts)), tokenizer, 64), 64)
    assert sorted(shown(rows, tokenizer)[1]) == sorted(text + "<end>" for text in texts)
    assert max(len(row["input_ids"]) for row in rows) == 64
    assert rows.tokens / (64 * len(rows)) > 0.9


def test_only_the_completion_is_learnt_and_what_does_not_fit_is_counted():
    tokenizer, pairs = tiny.byte_tokenizer(), [("1+1=", "2"), ("ab", "c" * 20), ("p" * 8, "q")]
    source = data(*({"prompt": prompt, "completion": completion} for prompt, completion in pairs))
    rows = pack(Sequences(source, tokenizer, 8), 8)
    assert shown(rows, tokenizer) == (["____2<end>", "__cccccc"], ["1+1=2<end>", "abcccccc"])
    assert source.stats.remarks() == [
        "1 record cut short at --max_length (first: a.jsonl, line 2).",
        "1 record skipped, as the prompt fills --max_length (first: a.jsonl, line 3).",
        "To keep them whole, --max_length must be 23 or more.",
    ]


def test_the_opening_token_is_added_and_one_across_the_prompts_edge_is_learnt():
    core = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4}, [("a", "b")]))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    (row,) = pack(Sequences(data({"prompt": "aa", "completion": "bb"}), tokenizer, 8), 8)
    assert row["input_ids"].tolist() == [0, 2, 4, 3, 1]
    assert row["labels"].tolist() == [-100, -100, 4, 3, 1]


@pytest.mark.parametrize(
    ("ending", "last_reply"),
    [
        ("", "no<end>"),
        ("!", "no<end>!"),
    ],
    ids=["plain", "ends the last turn differently"],
)
def test_a_chat_is_written_by_its_template_and_only_the_replies_are_learnt(ending, last_reply):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = TURNS + PROMPT.replace("LAST", ending)
    rows = pack(Sequences(data({"messages": CHAT}), tokenizer, 64), 64)
    learnt, whole = shown(rows, tokenizer)
    assert whole == [tokenizer.apply_chat_template(CHAT, tokenize=False)]
    assert learnt == ["_" * 20 + "yes<end>" + "_" * 11 + last_reply]


def test_a_chat_that_cannot_be_written_is_named():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(GaudiError, match=r"a.jsonl, line 1.*No system role"):
        list(Sequences(data({"messages": CHAT}), tokenizer, 64))


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        *((name, lambda data: data) for name in ("a.txt", "one-line.txt", "a.json", "a.csv")),
        ("a.txt", Spool),
    ],
    ids=["a.txt", "one-line.txt", "a.json", "a.csv", "as from a pipe"],
)
def test_memory_does_not_grow_with_the_file(name, kept):
    class Tokens:  # A token for 50 characters, to be quick.
        eos_token_id = sep_token_id = bos_token_id = 0
        bos_token = eos_token = None

        def __call__(self, texts, **_):
            return {"input_ids": [[next(ids)] * (len(text) // 50) for text in texts]}

    peaks, ids = [], itertools.count(1)  # No two records are equal.
    for count in (300, 3000):
        texts = ["word " * 400] * count
        as_json = json.dumps([{"text": text} for text in texts])
        as_text = (" " if name == "one-line.txt" else "\n").join(["text", *texts])
        Path(name).write_text(as_json if name == "a.json" else as_text)
        tracemalloc.start()
        rows, _ = pack_and_hold_out(Sequences(kept(Data([name], Columns())), Tokens(), 64), 64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert rows.tokens > 35 * count
    assert peaks[1] - peaks[0] < 300_000, "the file grew by 5.4 MB, and its tokens by 430 kB"


@pytest.mark.long(reason="the worker is a fresh interpreter that imports Transformers")
def test_a_worker_that_is_not_forked_reads_the_rows():
    rows = pack(Sequences(data({"text": "some text"}), tiny.byte_tokenizer(), 16), 16)
    (found,) = torch.utils.data.DataLoader(
        rows, None, num_workers=1, multiprocessing_context="spawn"
    )
    tiny.assert_same(found, rows[0])
