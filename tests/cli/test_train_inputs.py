"""`gaudi-ext train` never deletes or writes over what it reads."""

import json
import shutil
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiConfig
from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import TEXT, small_job


@pytest.fixture
def job():
    return [*small_job(), "--max_steps", "2", "--output_dir", "out", "--overwrite_output_dir"]


def contents(folder="."):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_refused(words, capsys):
    before = contents()
    assert main(words) == 2
    assert "would write over or delete" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize(
    "flags",
    [
        "--model out/checkpoint-2",
        "--model out/checkpoint-2 --lora_rank 2 --merge",
        "--model ./tiny/../out/checkpoint-2/",
        "--model link",
        "--model links",
        "--model out/checkpoint-2 --output_dir alias",
        "--model out/checkpoint-2 --resume_from_checkpoint out/checkpoint-1",
        "--model out/checkpoint-1/base",
        "--model out/checkpoint-7",
        "--model out/.partial-save",
        "--model out",
        "--model tiny --output_dir tiny",
        "--model out/adapter --lora_rank 2 --merge",
        "--data out/checkpoint-1/*.txt",
        "--data ~/out/checkpoint-1/more.txt",
        "--data out/README.md",
        "--data out/NOTICE.txt",
        "--eval_data out/checkpoint-1/more.txt",
        "--chat_template out/chat_template.jinja",
        "--chat_template out/checkpoint-2",
        "--gaudi_config_name out",
        "--accelerator_config out/checkpoint-1/empty.json",
        "--resume_from_checkpoint out/checkpoint-1/base",
        "--resume_from_checkpoint out/checkpoint-2 --output_dir out/checkpoint-2",
        "out/checkpoint-1/empty.json",
    ],
)
def test_an_input_that_would_be_lost_stops_the_run_first(job, flags, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("tiny/trainer_state.json").write_text("{}")
    for name in (
        "",
        "checkpoint-1",
        "checkpoint-2",
        "checkpoint-1/base",
        "adapter",
        ".partial-save",
    ):
        shutil.copytree("tiny", f"out/{name}")
    shutil.copytree("tiny", "elsewhere")
    links = {"link": "out/checkpoint-2", "alias": "out", "out/checkpoint-7": "elsewhere"}
    links |= {f"links/{file.name}": file for file in Path("out/checkpoint-2").iterdir()}
    Path("links").mkdir()
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    for name in ("checkpoint-1/more.txt", "README.md", "NOTICE.txt", "chat_template.jinja"):
        Path("out", name).write_text(TEXT)
    Path("out/checkpoint-1/empty.json").write_text(json.dumps({}))
    GaudiConfig().save_pretrained("out")
    words = flags.split()
    assert_refused([*job, *words] if len(words) > 1 else ["train", *words, *job[1:]], capsys)


def test_a_finished_runs_checkpoint_is_not_overwritten_from_itself(job, capsys):
    assert main(job) == 0
    assert_refused([*job, "--model", "out/checkpoint-2"], capsys)
    assert main([*job, "--model", "out/checkpoint-2", "--output_dir", "other"]) == 0


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --merge"])
def test_inputs_beside_the_checkpoints_are_read_and_kept(job, flags):
    shutil.copytree("tiny", "out/inputs/checkpoint-2")
    Path("out/notes.txt").write_text(TEXT)
    before = contents("out")
    job += ["--model", "out/inputs/checkpoint-2", "--data", "out/notes.txt", *flags.split()]
    assert main([*job, "--save_steps", "1"]) == main(job) == 0
    assert contents("out").items() >= before.items()
