"""Kills, full disks and second jobs."""

import fcntl
import io
import os
import resource
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import get_last_checkpoint

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.checkpoints import manifest
from tests.support import runs, tiny
from tests.support.kills import Kills

FLAGS = {"max_steps": 3, "save_total_limit": 1, "use_cpu": True, **runs.EVERY_STEP}
BEST = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}


def trainer(*callbacks, **flags):
    options = {"callbacks": list(callbacks)}
    return tiny.trainer(runs.model(), options=options, **{**FLAGS, **flags})


def hidden_names(folder="out"):
    return [path.name for path in Path(folder).rglob(".*")]


def check_each_kill(step, **flags):
    kills = Kills("out")
    watch = runs.At(step, kills.start, "on_step_end"), runs.At(step + 1, kills.stop)
    expected, resumed_from = runs.ending(trainer(*watch, **flags)), set()
    for _ in kills:
        resumed_from.add(last := get_last_checkpoint("out"))
        assert all(manifest.find_damage(path) is None for path in Path("out").glob("checkpoint-*"))
        with nullcontext() if last else pytest.warns(GaudiWarning, match="starting from zero"):
            found = runs.ending(trainer(**flags), resume_from_checkpoint=True)
        runs.assert_same_ending(found, expected)
        assert hidden_names() == []
    return resumed_from


@pytest.mark.without_sdk
def test_a_kill_at_every_file_operation_of_a_save_and_its_rotation():
    assert check_each_kill(2) == {"out/checkpoint-1", "out/checkpoint-2"}


@pytest.mark.without_sdk
def test_a_kill_at_every_file_operation_of_the_first_save():
    assert check_each_kill(1, max_steps=1) == {None, "out/checkpoint-1"}


@pytest.mark.long(reason="it resumes from each of dozens of states")
@pytest.mark.without_sdk
def test_a_kill_at_every_file_operation_of_the_last_save_and_the_final_deletion():
    assert check_each_kill(3, **BEST) == {f"out/checkpoint-{step}" for step in (1, 2, 3)}


def test_files_reach_the_disk_before_the_rename_and_that_before_the_deletion(monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(
        os, "fsync", lambda fd: (fsync(fd), events.append(os.readlink(f"/proc/self/fd/{fd}")))
    )
    monkeypatch.setattr(
        Path, "rename", lambda a, b: (rename(a, b), events.append((a.name, b.name)))
    )
    trainer(max_steps=2).train()
    published = events.index(("checkpoint-2", "checkpoint-2"))
    synced = {Path(e).name for e in events[:published] if "checkpoint-2" in e}
    assert synced >= {"checkpoint-2", *os.listdir("out/checkpoint-2")}
    assert events[published + 1] == str(Path("out").resolve())
    assert events[published + 2][0] == "checkpoint-1"


@pytest.mark.without_sdk
@pytest.mark.parametrize("shards", ["50GB", "60KB"])
def test_a_killed_save_model_leaves_the_old_model_or_the_new(shards):
    old, new = tiny.model("llama", vocabulary=80), tiny.model("llama")
    new.model.norm.weight.data += 1
    save = new.save_pretrained
    new.save_pretrained = lambda folder, **options: save(folder, max_shard_size=shards, **options)
    made = tiny.trainer(new, use_cpu=True)
    old.save_pretrained("model", max_shard_size="60KB")
    Path("model/notes.txt").write_text("mine")
    (kills := Kills("model")).start()
    made.save_model("model")

    def loaded():
        found = AutoModelForCausalLM.from_pretrained("model")
        source = old if found.config.vocab_size == 80 else new
        tiny.assert_same(found.state_dict(), source.state_dict())
        return source

    seen = set()
    for _ in kills:
        seen.add(loaded())
        made.save_model("model")
        assert (loaded(), hidden_names("model")) == (new, [])
    assert seen == {old, new}
    assert not any(path.is_symlink() for path in Path("model").iterdir())
    assert Path("model/notes.txt").read_text() == "mine"
    assert Path("model/model.safetensors.index.json").exists() == (shards == "60KB")


def test_a_file_system_without_links(monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    made = trainer()
    made.save_model()
    made.train()
    made.save_model()
    tiny.assert_same(
        AutoModelForCausalLM.from_pretrained("out").state_dict(), made.model.state_dict()
    )
    assert hidden_names() == []


def fill_disk(**_):
    sys.stdout = io.StringIO()  # The test's log is a file too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (fill_disk.room, resource.RLIM_INFINITY))


def empty_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def check_full_disk(room, **flags):
    expected = runs.ending(trainer(output_dir="whole", **flags))
    fill_disk.room = room
    fills = [runs.At(2, fill_disk, "on_step_end")] if os.getenv("RANK", "0") == "0" else []
    with pytest.raises(GaudiError, match=r"checkpoint-2.* could not be written.*disk full"):  # noqa: PT012
        try:
            trainer(*fills, **flags).train()
        finally:
            empty_disk()
    runs.on_first_rank(lambda: None)
    assert os.listdir("out") == ["checkpoint-1"]
    runs.on_first_rank(lambda: None)
    runs.assert_same_ending(runs.ending(trainer(**flags), resume_from_checkpoint=True), expected)


@pytest.mark.without_sdk
@pytest.mark.parametrize("room", [100, 50_000, 100_000], ids=["json", "safetensors", "torch"])
def test_a_full_disk(room):
    check_full_disk(room)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("room", [50_000, 100_000])
def test_a_full_disk_on_one_rank_stops_both(room):
    check_full_disk(room, **BEST, save_total_limit=2)


@pytest.mark.without_sdk
def test_a_full_disk_keeps_the_saved_model():
    made = trainer()
    made.save_model()
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    fill_disk.room = 50_000
    fill_disk()
    with pytest.raises(OSError, match="could not be written"):
        made.save_model()
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == before


@pytest.mark.without_sdk
def test_a_second_job_is_refused_but_not_the_restart_of_a_dead_one():
    def second_job():
        for act in (trainer().train, trainer().save_model):
            with pytest.raises(GaudiError, match="Another job is running in out"):
                act()

    def try_it_then_die(**_):
        assert runs.in_child(second_job) == 0
        os.kill(os.getpid(), signal.SIGKILL)

    flags = {"dataloader_num_workers": 1}  # The worker outlives the kill.
    assert runs.in_child(trainer(runs.At(2, try_it_then_die), **flags).train) == -signal.SIGKILL
    assert trainer(**flags).train(resume_from_checkpoint=True).global_step == 3


def test_a_folder_that_cannot_be_locked_warns(monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(GaudiError, match=r"(?s)can't be locked.*--gaudi_strict"):
        trainer(gaudi_strict=True).train()
    assert os.listdir("out") == []
    with pytest.raises(GaudiError, match="can't be locked"):
        trainer(gaudi_strict=True).save_model()
    assert Path("out/model.safetensors").exists()
    with pytest.warns(GaudiWarning, match="can't be locked"):
        trainer().train()


def test_rotation_and_the_best_checkpoint_are_stocks():
    flags = {**FLAGS, **BEST, "max_steps": 5, "save_total_limit": 2}
    expected = runs.ending(tiny.stock_trainer(runs.model(), **flags, output_dir="stock"))
    runs.assert_same_ending(runs.ending(ours := trainer(**flags)), expected)
    assert runs.steps_in() == runs.steps_in("stock") == [1, 5]
    assert ours.state.best_model_checkpoint == "out/checkpoint-1"
    assert '"out/checkpoint-1"' in Path("out/checkpoint-1/trainer_state.json").read_text()
    assert torch.load("out/checkpoint-5/training_args.bin", weights_only=False).output_dir == "out"


def test_a_checkpoint_is_pushed_once_it_has_its_name(monkeypatch):
    pushed = []
    monkeypatch.setattr(
        tiny.Trainer, "_push_from_checkpoint", lambda _, to: pushed.append((to, os.listdir("out")))
    )
    made = trainer(max_steps=1)
    made.args.push_to_hub = True
    made.train()
    assert pushed == [("out/checkpoint-1", ["checkpoint-1"])]


def test_a_callbacks_own_files_stay_in_the_checkpoint():
    def write(**_):
        Path("out/checkpoint-3").mkdir()
        Path("out/checkpoint-3/optimizer_notes.txt").write_text("mine")

    trainer(runs.At(3, write, "on_step_end")).train()
    assert Path("out/checkpoint-3/optimizer_notes.txt").read_text() == "mine"
    assert manifest.find_damage(Path("out/checkpoint-3")) is None


def test_a_new_run_beside_an_old_ones_later_checkpoint_says_so():
    trainer().train()
    with pytest.warns(GaudiWarning, match="checkpoint-3 is from an earlier run"):
        trainer(max_steps=2, save_total_limit=None).train()


def test_and_refuses_before_any_step_if_strict():
    trainer().train()
    made = trainer(max_steps=2, gaudi_strict=True)
    with pytest.raises(GaudiError, match=r"(?s)earlier run.*--gaudi_strict"):
        made.train()
    assert (made.state.global_step, runs.steps_in()) == (0, [3])


def test_and_neither_rotates_it_away_nor_resumes_from_it():
    trainer(max_steps=5, save_steps=5, seed=1).train()
    flags = {"save_steps": 2, "max_steps": 8}
    expected = runs.ending(trainer(output_dir="whole", **flags))
    with pytest.warns(GaudiWarning, match="Move it away"), pytest.raises(ZeroDivisionError):
        trainer(runs.At(5, lambda **_: 1 / 0), **flags).train()
    assert runs.steps_in() == [4, 5]
    runs.assert_same_ending(runs.ending(trainer(**flags), resume_from_checkpoint=True), expected)
    assert runs.steps_in() == [5, 8]


def test_a_resume_from_an_older_checkpoint_rotates_no_later_one_away():
    trainer(max_steps=5, save_total_limit=None).train()
    trainer(max_steps=3).train("out/checkpoint-2")
    assert runs.steps_in() == [3, 4, 5]
    trainer(max_steps=4).train(True)
    assert runs.steps_in() == [4, 5]


def test_a_checkpoint_that_a_callback_names_as_the_best_is_kept():
    made = trainer(max_steps=4, save_total_limit=2)
    name = runs.At(2, lambda **_: setattr(made.state, "best_model_checkpoint", "out/checkpoint-1"))
    made.add_callback(name)
    made.train()
    assert runs.steps_in() == [1, 4]
