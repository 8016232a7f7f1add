"""What a resumed `gaudi-ext train` keeps, forgets and refuses."""

import contextlib
import datetime
import io
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from optimum_gaudi_ext import GaudiWarning
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune import preparation
from optimum_gaudi_ext.finetune.output.provenance import read_provenance
from tests.cli.train_jobs import EAGER, as_released, interrupt, losses, small_job, small_model
from tests.support import architectures, tiny

STORED = Path(__file__).parents[1] / "stored" / "0.1.0" / "train"
STORED_JOB = (
    "train --model tiny --data data.jsonl --max_length 16 --learning_rate 0.1 --optim sgd "
    "--max_steps 10 --save_steps 4 --report_to none"
)


@pytest.fixture
def job():
    return small_job()


def steps_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def state_of(checkpoint):
    return json.loads(Path(checkpoint, "trainer_state.json").read_text())


@pytest.mark.parametrize("asked", [[], ["--resume_from_checkpoint", "out/checkpoint-2"]], ids=str)
def test_a_resume_keeps_as_many_checkpoints_as_the_run_was_asked_to(job, asked):
    job += ["--output_dir", "out", "--save_steps", "2"]
    interrupt([*job, "--save_total_limit", "4"], after_step=7)
    assert main([*job, *asked]) == 0
    assert steps_in("out") == [4, 6, 8, 10]


@pytest.mark.parametrize("recorded", [True, False], ids=["now", "by 0.1.0"])
@pytest.mark.filterwarnings("ignore:The resume from")
def test_the_best_loss_on_other_evaluation_data_is_forgotten(job, recorded):
    Path("easy.txt").write_text("the quick brown fox jumps over the lazy dog.")
    Path("hard.txt").write_text("QZX#@!KJW%^&QQ1")
    job += ["--output_dir", "out", "--load_best_model_at_end", "--eval_strategy", "steps"]
    job += ["--eval_steps", "2", "--save_steps", "2"]
    interrupt([*job, "--eval_data", "easy.txt"], after_step=5)
    if not recorded:
        state = state_of("out/checkpoint-4")
        del state["stateful_callbacks"]["gaudi-ext train"]["held_out"]
        Path("out/checkpoint-4/trainer_state.json").write_text(json.dumps(state))
        for ours in ("gaudi_manifest.json", "gaudi_resume_0.json"):
            Path("out/checkpoint-4", ours).unlink()
    interrupt([*job, "--eval_data", "hard.txt"], after_step=5)  # Before it has saved anything.
    assert main([*job, "--eval_data", "hard.txt"]) == 0
    state = state_of(f"out/checkpoint-{steps_in('out')[-1]}")
    later = [
        log["eval_loss"] for log in state["log_history"] if log["step"] > 4 and "eval_loss" in log
    ]
    assert state["best_metric"] == min(later)


def test_an_adapter_is_not_resumed_on_other_base_weights(job, capsys):
    job += ["--output_dir", "out", "--save_steps", "4", "--lora_rank", "2"]
    interrupt(job, after_step=6)
    shutil.copytree("out/checkpoint-4", "copy/checkpoint-4")
    other = small_model()
    with torch.no_grad():
        other.transformer.h[0].mlp.c_fc.weight[3, 5] += 1
    other.save_pretrained("tiny")
    for flags in ([], ["--output_dir", "new", "--resume_from_checkpoint", "copy/checkpoint-4"]):
        assert main([*job, *flags]) == 2
        assert "was trained on other weights" in capsys.readouterr().err
    small_model().save_pretrained("tiny")
    assert main(job) == 0
    assert "Resuming after step 4" in capsys.readouterr().out


def test_a_checkpoint_keeps_the_day_on_which_its_run_began(job, monkeypatch):
    class Earlier(datetime.date):
        today = classmethod(lambda _: datetime.date(2020, 2, 3))

    with monkeypatch.context() as patch:
        patch.setattr(
            "optimum_gaudi_ext.finetune.output.provenance.datetime", SimpleNamespace(date=Earlier)
        )
        main([*job, "--max_steps", "1"])
    assert read_provenance([Path("outputs/tiny/checkpoint-1")]).date == "2020-02-03"


@pytest.mark.parametrize("released", [False, True], ids=["now", "by 0.2.0"])
@pytest.mark.filterwarnings("error::optimum_gaudi_ext.GaudiWarning")
def test_a_model_with_a_window_keeps_the_layout_of_its_rows(chat_job, released, capsys):
    settings = {"vocab_size": 257, "sliding_window": 4, "num_hidden_layers": 1}
    architectures.build("mistral", **settings).save_pretrained("tiny")
    chat_job += ["--max_length", "128", "--per_device_train_batch_size", "1"]
    with pytest.MonkeyPatch.context() as patch:
        if released:
            patch.setattr(preparation, "obstacle_to_packing", lambda *_: "of its window")
        assert main([*chat_job, "--output_dir", "unbroken"]) == 0
        interrupt(chat_job, after_step=6)
    if released:
        as_released("outputs/tiny/checkpoint-4")
    capsys.readouterr()
    assert main(chat_job) == 0
    assert ("not packed" in capsys.readouterr().out) == released
    assert_same_weights("outputs/tiny", "unbroken")


@pytest.fixture
def stored_job():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    tiny.save_language_model("tiny")
    return STORED_JOB.split()


def test_a_run_of_the_first_release_goes_on_with_its_own_rows(stored_job, capsys):
    with pytest.warns(GaudiWarning, match="split of 0.1.0"):
        interrupt(stored_job, after_step=9)
    with pytest.warns(GaudiWarning, match="split of 0.1.0"):
        assert main(stored_job) == 0
    output = capsys.readouterr().out
    assert re.findall(r"Resuming after step (\d+)", output) == ["4", "8"]
    unbroken = json.loads(Path("unbroken.json").read_text())["held_out_loss_after"]
    assert losses(output)[-1] == pytest.approx(unbroken, abs=2e-4)
    assert steps_in("outputs/tiny") == [4, 8, 10]  # Its --save_total_limit is not known.


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"purpose": "rehearsal"}, "in a rehearsal"),
        ({"abandoned": ["checkpoint-4 1767000000000000000"]}, "is not from the run"),
    ],
)
def test_what_the_first_release_would_not_resume_is_not_resumed(stored_job, entry, message, capsys):
    file = Path("outputs/tiny/.gaudi-run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | entry))
    assert main([*stored_job, "--output_dir", "outputs/tiny"]) == 2
    assert message in capsys.readouterr().err


def test_a_run_of_the_first_release_whose_tokens_differ_is_left_as_it_is(stored_job, capsys):
    Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace("2+1", "1+2"))
    assert main(stored_job) == 2
    assert "begun by release 0.1.0" in capsys.readouterr().err
    assert steps_in("outputs/tiny") == [4]
    with pytest.warns(GaudiWarning) as heard:
        assert main([*stored_job, "--resume_from_checkpoint", "outputs/tiny/checkpoint-4"]) == 0
    assert "some that it was trained on" in " ".join(tiny.our_warnings(heard))


@pytest.fixture
def chat_job(job):
    lines = (json.dumps({"instruction": f"{n}?", "output": str(7**n % 999)}) for n in range(60))
    Path("data.txt").write_text("\n".join(lines))
    return [*job[:3], *job[5:], "--save_steps", "4"]  # With no --max_length.


def assert_same_weights(*folders):
    tiny.assert_same(*(AutoModelForCausalLM.from_pretrained(f).state_dict() for f in folders))


def test_a_restart_has_the_same_rows_whatever_the_tokenizer_does_now(chat_job, monkeypatch, capsys):
    assert main([*chat_job, "--output_dir", "unbroken"]) == 0
    interrupt(chat_job, after_step=6)
    assert Path("outputs/tiny/.gaudi-rows").stat().st_mode & 0o077 == 0
    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", lambda *_, **__: 1 / 0)
    assert main(chat_job) == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_same_weights("outputs/tiny", "unbroken")
    assert not list(Path("outputs/tiny").glob(".gaudi-rows*"))


def test_stored_rows_never_hide_a_change_to_the_files_and_may_be_damaged(chat_job, capsys):
    Path("t.jinja").write_text(template := "{% for m in messages %}{{ m.content }}{% endfor %}")
    chat_job += ["--chat_template", "t.jinja", "--output_dir", "out"]
    interrupt(chat_job, after_step=6)
    Path("t.jinja").write_text(f">{template}")
    assert main(chat_job) == 2
    assert "other data" in capsys.readouterr().err
    Path("t.jinja").write_text(template)
    rows = Path("out/.gaudi-rows")
    rows.write_bytes(rows.read_bytes()[:-4] + b"XXXX")
    assert main(chat_job) == 0
    assert "Resuming after step 4" in capsys.readouterr().out


def test_a_restart_finds_its_folder_after_an_earlier_one_was_deleted(job, capsys):
    Path("outputs/tiny").mkdir(parents=True)
    interrupt([*job, "--save_steps", "4"], after_step=6)
    Path("outputs/tiny").rmdir()
    assert main([*job, "--save_steps", "4"]) == 0
    assert "Resuming after step 4" in capsys.readouterr().out


def test_a_restart_before_any_checkpoint_takes_the_same_folder(job):
    job += ["--max_steps", "2"]
    interrupt(job, after_step=1)
    assert main(job) == 0
    assert [folder.name for folder in Path("outputs").iterdir()] == ["tiny"]


def test_a_restart_keeps_the_commit_of_the_hub_that_it_began_with(job, monkeypatch, tmp_path):
    cached = tmp_path / "cache" / "models--ann--tiny"

    def publish(commit):
        shutil.copytree("tiny", cached / "snapshots" / commit)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / "main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    job += ["--model", "ann/tiny", "--lora_rank", "2", "--merge", "--save_steps", "4"]
    publish("a" * 40)
    assert main([*job, "--output_dir", "unbroken"]) == 0
    interrupt(job, after_step=6)
    small_model(initializer_range=0.1).save_pretrained("tiny")
    publish("b" * 40)
    assert main(job) == 0
    assert_same_weights("outputs/tiny", "unbroken")


@pytest.mark.hpu
def test_a_run_keeps_its_precision_on_another_device(job):
    job += ["--lora_rank", "2", "--save_steps", "4", "--output_dir", "out", *EAGER]
    interrupt(job, after_step=6)
    os.environ["ACCELERATE_USE_CPU"] = "true"
    with pytest.warns(GaudiWarning, match="the device was hpu and is cpu"):
        assert main(job) == 0
    assert state_of("out/checkpoint-10")["stateful_callbacks"]["gaudi-ext train"]["dtype"] == "bf16"


@pytest.mark.hpu
def test_a_run_of_the_first_release_keeps_that_releases_defaults(stored_job):
    assert read_provenance([Path("outputs/tiny/checkpoint-4")]).length == 128
    with contextlib.redirect_stdout(printed := io.StringIO()), pytest.warns(GaudiWarning):
        assert main(stored_job) == 0
    assert re.search(
        r"device +hpu.*mode +eager .*mixed_precision +no ", printed.getvalue(), re.DOTALL
    )
    unbroken = json.loads(Path("unbroken.json").read_text())["held_out_loss_after"]
    assert losses(printed.getvalue())[-1] == pytest.approx(unbroken, abs=0.05)
