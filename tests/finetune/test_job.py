"""`fine_tune` from Python, with no command line."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum_gaudi_ext import GaudiError
from optimum_gaudi_ext.finetune.job import RUN_FILE, Job
from optimum_gaudi_ext.finetune.output import run_file
from optimum_gaudi_ext.finetune.run import fine_tune
from tests.support import tiny

TEXTS = [f"the fox {n} and the dog." for n in range(8)]


def loss_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor(tiny.byte_tokenizer()([f"{text}<end>" for text in TEXTS])["input_ids"])
    return pytest.approx(model(input_ids=tokens, labels=tokens).loss.item(), abs=1e-4)


def test_a_job_gives_a_result():
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    training = {"max_steps": 3, "learning_rate": 1e-2, "lr_scheduler_kwargs": {}, "report_to": []}
    model = str(tiny.save_language_model("tiny"))
    job = Job(
        model=model,
        data=("a.jsonl",),
        eval_data=("b.jsonl",),
        max_length=32,
        sample_length=2,
        training=training,
    )
    before = dataclasses.asdict(job)

    result = fine_tune(job, (said := []).append)

    assert (result.folder, result.saved, result.steps) == (Path("outputs/tiny"), "model", 3)
    assert (result.loss_before, result.loss_after) == (loss_of(model), loss_of(result.folder))
    assert result.loss_after < result.loss_before
    assert tuple(said[-3:]) == result.samples
    assert dataclasses.asdict(job) == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": "a.txt"}, "data takes a tuple"),
        ({"dtype": "fp16"}, "must be bf16 or fp32"),
        ({"merge": True}, "is for a LoRA run"),
        ({"training": {"max_stepz": 1}}, "max_stepz"),
    ],
)
def test_a_mistake_raises_before_any_work(fields, message):
    with pytest.raises(GaudiError, match=message):
        fine_tune(Job(**fields))
    assert not list(Path().iterdir())


def test_a_job_shows_no_token():
    assert "hunter2" not in repr(Job(training={"hub_token": "hunter2"}))


def test_a_stored_flag_with_its_default_value_is_the_same_as_none():
    flags = {"model": Job.model, "lora_rank": 0, "dtype": None, "load_in_4bit": False, "seed": 1}
    Path(RUN_FILE).write_text(json.dumps({"flags": flags, "devices": "1 x cpu", "finished": False}))
    assert (
        run_file.read(Path())["flags"] == run_file.fingerprint(Job(training={"seed": 1}))["flags"]
    )
