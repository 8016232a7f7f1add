"""The examples, on tiny local models. The long tests give them their real default models."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.processes import ROOT, gaudi_ext

pytestmark = pytest.mark.compat
EXAMPLES = ROOT / "examples"
ON_GAUDI = "--use_habana --use_lazy_mode --output_dir out --disable_tqdm True"
TINY = "--model tiny --max_length 64"
OWN_FLAGS = {
    "text_classification": "--bf16 --max_steps 80",
    "summarization": "--bf16 --max_steps 12 --generation_max_length 7",
    "lora_sft": "--max_steps 8 --max_length 128",
    "dpo": "--max_steps 8 --max_length 128",
}
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


def save_tiny_model(example):
    tokenizer = tiny.padding_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained("tiny")
    if example == "text_classification":
        sizes = {"dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
        config = transformers.DistilBertConfig(vocab_size=len(tokenizer), **sizes)
        torch.manual_seed(0)
        model = transformers.DistilBertModel(config)
    else:
        kind = "t5" if example == "summarization" else "llama"
        model = tiny.model(kind, vocabulary=len(tokenizer))
    model.save_pretrained("tiny")


@pytest.fixture(autouse=True)
def _tiny_model(example):
    """Made outside the test's own process, where saving would load the SDK."""
    save_tiny_model(example)


def run(example, flags):
    import datasets

    datasets.config.HF_DATASETS_CACHE = Path("cache")
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [example, *f"{ON_GAUDI} {TINY} {OWN_FLAGS[example]} {flags}".split()]
    return runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")["trainer"]


def write(records):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))


def write_short_lines(example, count):
    lines = [f"Line {n} is short." for n in range(count)]
    if example == "dpo":
        write({"prompt": line, "chosen": " Yes.", "rejected": " No."} for line in lines)
    else:
        write({"text": line, "label": n % 2, "summary": "Short."} for n, line in enumerate(lines))


def metrics():
    return json.loads(Path("out/eval_results.json").read_text())


@pytest.mark.hpu
@pytest.mark.parametrize("example", OWN_FLAGS)
def test_it_learns_from_its_default_data(example):
    trainer = run(example, "--eval_on_start --learning_rate 3e-3")
    assert (trainer.model.device.type, trainer.gaudi_plan.mode) == ("hpu", "lazy")
    assert metrics()["eval_loss"] < trainer.state.log_history[0]["eval_loss"]
    assert Path("out/adapter_model.safetensors").exists() == (example in ("lora_sft", "dpo"))


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("example", "target", "metric"),
    [("text_classification", "label", "accuracy"), ("summarization", "summary", "word_f1")],
)
def test_it_solves_an_easy_task_from_a_file(example, target, metric):
    write({"text": letter * 9, target: f"{letter} " * 3} for letter in "ab" * 20)
    run(example, "--data data.jsonl --max_steps 40 --learning_rate 1e-2")
    assert metrics()[f"eval_{metric}"] == 1


@pytest.mark.long(reason="a new interpreter compiles the model, to train and to evaluate")
@pytest.mark.parametrize("example", OWN_FLAGS)
def test_it_compiles_with_no_finding_of_the_compiler(example):
    write_short_lines(example, 20)
    flags = f"{ON_GAUDI} {TINY} {OWN_FLAGS[example]} --data data.jsonl --max_steps 2"
    job = [EXAMPLES / f"{example}.py", *flags.replace("use_lazy_mode", "torch_compile").split()]
    gaudi_ext("rehearse", "--report", "report.json", *job, env={"HF_DATASETS_CACHE": "cache"})
    report = json.loads(Path("report.json").read_text())
    assert [one for one in report["findings"] if one["kind"] != "padding"] == []
    assert report["ranks"][0]["compiled_share"] > 0.5
    assert 0 < metrics()["eval_loss"] < 10


@pytest.mark.long(reason="it downloads and trains a real model")
@pytest.mark.parametrize("example", OWN_FLAGS)
def test_it_runs_on_its_real_model(example):
    write_short_lines(example, 10)
    flags = f"{ON_GAUDI} --data data.jsonl --save_strategy no".split()
    gaudi_ext("rehearse", EXAMPLES / f"{example}.py", *flags, env={"HF_DATASETS_CACHE": "cache"})
    assert 0 < metrics()["eval_loss"] < 10


@pytest.mark.long(reason="it downloads a real model, which generates at each step")
@pytest.mark.parametrize("example", ["grpo"])
def test_grpo_raises_the_reward_of_its_real_model(example):
    flags = f"{ON_GAUDI} --max_steps 10 --logging_steps 1 --save_steps 10 --max_completion_length 8"
    flags += " --learning_rate 3e-3 --per_device_eval_batch_size 40"
    gaudi_ext("rehearse", EXAMPLES / "grpo.py", *flags.split(), env={"HF_DATASETS_CACHE": "cache"})
    history = json.loads(Path("out/checkpoint-10/trainer_state.json").read_text())["log_history"]
    before = sum(log["reward"] for log in history[:2]) / 2
    assert metrics()["eval_reward"] > before + 0.2
