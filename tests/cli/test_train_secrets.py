"""`gaudi-ext train` stores, prints and uploads no secret, and uploads no local path."""

import json
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoModelForCausalLM, trainer

from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import interrupt, small_job

SECRET = "s3cr3tvalue"


@pytest.fixture
def job():
    return small_job()


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        (f"--hub_tokn {SECRET}", ""),
        (f"--hub_tokn={SECRET}", ""),
        (f"--hub_={SECRET}", ""),
        (f"--hub_token= {SECRET}", ""),
        (f"--data https://ann:{SECRET}@example.invalid/a.jsonl", ""),
        (f"--model ./{SECRET} --hub_token {SECRET}", ""),
        (f'--lr_scheduler_kwargs {{"api_key":"{SECRET}"', ""),
        ("", f"hub_tokn: {SECRET}"),
        ("", f"hub_token: [a, {SECRET}]"),
        ("", f"hub_token: *{SECRET}"),
        ("", f"lr_scheduler_kwargs: {{key: {SECRET}, key: 2}}"),
        ("", f"hub_token {SECRET}: 1"),
        ("", f"hub_token: {SECRET}\nmodel: ./{SECRET}"),
    ],
)
def test_a_mistake_shows_no_secret(flags, file, capsys):
    Path("job.yaml").write_text(f"seed: 1\n{file}")
    assert main(["train", "job.yaml", *flags.split()]) == 2
    assert SECRET not in "".join(capsys.readouterr())


def test_the_run_file_holds_no_secret_and_still_finds_its_run(job, capsys):
    job += ["--hub_token", SECRET, "--save_steps", "4", "--optim_args", f"api_key={SECRET}"]
    job += ["--gradient_checkpointing_kwargs", json.dumps({"password": SECRET})]
    interrupt(job, after_step=6)
    assert SECRET not in Path("outputs/tiny/.gaudi-run.json").read_text()
    assert main(job) == 0
    output = "".join(capsys.readouterr())
    assert "Resuming after step 4" in output
    assert SECRET not in output


@pytest.mark.parametrize("rank", ["0", "2", "2 --merge"], ids=["whole", "lora", "merged"])
def test_a_push_publishes_no_local_path(job, rank, monkeypatch, tmp_path):
    uploaded = []

    def upload_folder(*_, folder_path, ignore_patterns=None, **__):
        names = [
            str(p.relative_to(folder_path)) for p in Path(folder_path).rglob("*") if p.is_file()
        ]
        for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
            uploaded.append((name, Path(folder_path, name).read_bytes()))
        (done := Future()).set_result(None)
        return done

    def create_repo(*_, **__):
        return SimpleNamespace(repo_id="ann/out")

    for fake in (upload_folder, create_repo):
        monkeypatch.setattr(
            trainer if hasattr(trainer, fake.__name__) else HfApi, fake.__name__, fake
        )
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    job[-1:] = [
        str(tmp_path / "data.txt"),
        "--model",
        str(tmp_path / "tiny"),
        "--lora_rank",
        *rank.split(),
    ]
    job += ["--output_dir", str(tmp_path / "out"), "--save_steps", "1", "--max_steps", "2"]
    assert main([*job, "--push_to_hub", "--hub_token", SECRET]) == 0

    assert any("adapter" in name for name, _ in uploaded) == (rank == "2")
    assert any(name == "model.safetensors" for name, _ in uploaded) == (rank != "2")
    assert any(name.startswith("runs/") for name, _ in uploaded)
    assert not [name for name, content in uploaded if SECRET.encode() in content]
    assert not [name for name, content in uploaded if str(tmp_path).encode() in content]
    monkeypatch.chdir("out")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gpt2"
