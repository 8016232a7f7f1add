"""Several runs in one folder, of which the last one dies. A resume continues that one."""

import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import warnings
from pathlib import Path

import pytest
from safetensors.torch import load_file

from optimum_gaudi_ext import GaudiTrainer, GaudiWarning
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.job import RUN_FILE
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.output import run_file
from optimum_gaudi_ext.finetune.tokenization import Tokenization
from tests.cli.train_jobs import interrupt, small_job, small_model
from tests.support import runs, tiny

ANEW = ["--overwrite_output_dir"]
OTHER = ["--seed", "1"]
POINTS = {
    "reading": (Tokenization, "corpus"),
    "loading": (LanguageModel, "load"),
    "deleting": (shutil, "rmtree"),
    "stepping": (GaudiTrainer, "training_step"),
}
pytestmark = pytest.mark.filterwarnings("ignore:.* was made with")


def short_job():
    flags = "--max_steps 4 --save_steps 2 --save_total_limit 2 --report_to none --output_dir out"
    return [*small_job(), *flags.split()]


@pytest.fixture
def job():
    return short_job()


def die(job, point):
    def death(*_, **__):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*POINTS[point], death)
        assert main(job) == 130


def resumed_step(job, capsys):
    capsys.readouterr()
    assert main(job) == 0
    return int([0, *re.findall(r"Resuming after step (\d+)", capsys.readouterr().out)][-1])


def assert_same_weights(*folders):
    tiny.assert_same(*(load_file(f"{folder}/model.safetensors") for folder in folders))


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def histories(*points):
    """Each starts from the folder as it is now."""
    shutil.copytree("out", "before")
    for point in points:
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        yield point


def test_a_run_that_started_anew_and_died_before_its_first_checkpoint(job, capsys):
    interrupt([*job, "--save_steps", "1"], after_step=3)
    small_model(initializer_range=0.1).save_pretrained("tiny")
    assert main([*job, "--output_dir", "unbroken"]) == 0
    for point in histories(*POINTS):
        die([*job, *ANEW], point)
        assert resumed_step(job, capsys) == 0, point
        assert_same_weights("out", "unbroken")
        assert runs.steps_in() == [2, 4], point


def test_the_earlier_runs_command_neither_goes_on_nor_deletes(job, capsys):
    interrupt(job, after_step=3)
    die([*job, *OTHER, *ANEW], "loading")
    assert main(job) == 2
    assert "--seed 1 (now unset)" in capsys.readouterr().err
    assert resumed_step([*job, "--resume_from_checkpoint", "out/checkpoint-2"], capsys) == 2


def test_a_dead_run_lends_its_permission_to_overwrite_to_no_other(job, capsys):
    assert main([*job, "--save_strategy", "no"]) == 0
    die([*job, *OTHER, *ANEW], "stepping")
    assert main([*job, "--seed", "2"]) == 2
    assert resumed_step([*job, *OTHER], capsys) == 0


def test_a_run_that_was_refused_has_not_started(job):
    interrupt(job, after_step=3)
    before = contents()
    mistakes = ["--model missing/model/x", "--max_length 99", "--adam_beta1 9"]
    for mistake, folder in itertools.product(mistakes, ("out", "new/out")):
        assert main([*job, *ANEW, *mistake.split(), "--output_dir", folder]) == 2
        assert contents() == before, mistake
        assert not Path("new").exists(), mistake


@pytest.mark.parametrize("origin", ["out", "other"])
def test_a_run_from_a_named_checkpoint_that_has_none_of_its_own(job, origin, capsys):
    assert main([*job, "--output_dir", origin]) == 0
    shutil.copytree(origin, "unbroken")
    if origin != "out":
        assert main([*job, *OTHER]) == 0
    for point in histories("loading", "stepping"):
        die([*job, *ANEW, "--resume_from_checkpoint", f"{origin}/checkpoint-2"], point)
        assert resumed_step(job, capsys) == 2, point
        assert_same_weights("out", "unbroken")


def test_an_origin_is_not_forgotten_in_an_empty_folder(job, capsys):
    interrupt([*job, "--output_dir", "first"], after_step=3)
    die([*job, "--resume_from_checkpoint", "first/checkpoint-2"], "loading")
    shutil.move("first", "away")
    assert main(job) == 2
    shutil.move("away", "first")
    assert resumed_step(job, capsys) == 2


def test_the_same_command_goes_on_once_its_origin_was_rotated_away(job, capsys):
    job += ["--save_steps", "1", "--save_total_limit", "1"]
    interrupt(job, after_step=1)
    job += ["--resume_from_checkpoint", "out/checkpoint-1"]
    interrupt(job, after_step=3)
    assert resumed_step(job, capsys) == 3


def test_an_earlier_runs_checkpoint_is_compared_with_its_own_data(job):
    assert main(job) == 0
    Path("data.txt").write_text(Path("data.txt").read_text().replace("fox", "cat"))
    for step in (2, 4):
        named = ["--resume_from_checkpoint", f"out/checkpoint-{step}"]
        with pytest.warns(GaudiWarning, match="other data"):
            assert main([*job, *named, "--save_strategy", "no"]) == 0


def test_a_released_run_that_went_back_goes_on_from_there(job, capsys):
    assert main(job) == 0
    left = hashlib.sha256(Path("out/checkpoint-4/trainer_state.json").read_bytes()).hexdigest()
    run = run_file.read(Path("out")) | {"finished": False, "abandoned": [left]}
    run["from"] = os.path.abspath("out/checkpoint-2")
    Path("out", RUN_FILE).write_text(json.dumps(run))
    die(job, "stepping")
    assert resumed_step(job, capsys) == 2


def test_the_default_folder_is_that_of_the_last_start(job, capsys):
    job = job[:-2]
    interrupt(job, after_step=3)
    die([*job, *ANEW], "loading")
    assert resumed_step(job, capsys) == 0
    assert Path("outputs/tiny-2/model.safetensors").exists()


@pytest.mark.without_sdk
def test_a_second_command_leaves_a_running_ones_folder_as_it_is():
    job, usual = short_job(), LanguageModel.load

    def load(*positional, **keywords):
        LanguageModel.load, before = usual, contents()
        assert runs.in_child(lambda: os._exit(main([*job, *OTHER, *ANEW]))) == 2
        assert contents() == before
        return usual(*positional, **keywords)

    LanguageModel.load = load
    assert main(job) == 0


@pytest.mark.long(reason="kills and reruns a job dozens of times")
@pytest.mark.without_sdk
@pytest.mark.parametrize("history", ["anew", "merged", "gone back", "from elsewhere"])
def test_a_kill_at_the_file_operations_of_a_later_run(history):
    warnings.simplefilter("ignore", GaudiWarning)
    job = [*short_job(), *(["--lora_rank", "2", "--merge"] if history == "merged" else [])]
    assert main([*job, *OTHER, "--output_dir", "unbroken"]) == 0
    assert main([*job, *OTHER] if history == "gone back" else [*job, "--save_steps", "1"]) == 0
    shutil.copytree("out", "before")
    job += [*OTHER, "--save_total_limit", "1"]
    origin = {"gone back": "out", "from elsewhere": "unbroken"}.get(history)
    start = [*ANEW, *(["--resume_from_checkpoint", f"{origin}/checkpoint-2"] if origin else [])]

    def killed(number):
        runs.kill_at_file_operation(number, "out/")
        os._exit(main([*job, *start]))

    resumes = 0
    for number in itertools.count(1, 37):
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        if not (status := runs.in_child(lambda number=number: killed(number))):
            break
        assert status == -signal.SIGKILL
        run = run_file.read(Path("out"))
        if not run["finished"]:
            resumes += 1
            assert main(job) == 0, number
        elif run == run_file.read(Path("before")):  # It has not started.
            assert_same_weights("out", "before")
            continue
        assert_same_weights("out", "unbroken")
    assert resumes > 3
