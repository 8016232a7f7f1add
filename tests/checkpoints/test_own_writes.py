"""What a job's callbacks and subclasses write into a checkpoint is part of it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from optimum_gaudi_ext import GaudiError, GaudiTrainer, GaudiWarning
from optimum_gaudi_ext.checkpoints import edits, manifest
from optimum_gaudi_ext.training.trainer import GaudiTrainerMixin
from tests.checkpoints.test_whole_saves import BEST, FLAGS, empty_disk, fill_disk
from tests.support import runs, tiny
from tests.support.kills import Kills


def edit(folder, name="note"):
    file = Path(folder, "config.json")
    config = json.loads(file.read_text())
    with file.open("w") as stream:  # A kill at the next file operation leaves it empty.
        Path(folder, f"{name}.txt").write_text("mine")
        json.dump({**config, name: 1}, stream)


def is_edited(folder, name="note"):
    return name in json.loads(Path(folder, "config.json").read_text())


def is_whole(folder):
    return manifest.find_damage(Path(folder)) is None


def on(event, act):
    def call(self, args, state, control, **_):
        if args.should_save:
            act(f"{args.output_dir}/checkpoint-{state.global_step}", state)

    return type("Own", (TrainerCallback,), {event: call})()


def override(name, bases=(GaudiTrainer,)):
    """It works the folder out by itself, and writes there before and after its parent."""

    def method(self, *positional, **keywords):
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if self.args.should_save and self.state.global_step % 2:
            folder.mkdir(exist_ok=True)
            (folder / "before.txt").write_text("mine")
        getattr(super(own, self), name)(*positional, **keywords)
        if self.args.should_save:
            edit(folder)

    own = type("Own", bases, {name: method})
    return own


def inner_override():
    return type("Mixed", (GaudiTrainerMixin, override("_save_checkpoint", (Trainer,))), {})


WRITERS = {
    "on_save": lambda: (GaudiTrainer, [on("on_save", lambda folder, _: edit(folder))]),
    "_save": lambda: (override("_save"), []),
    "save_model": lambda: (override("save_model"), []),
    "_save_checkpoint": lambda: (override("_save_checkpoint"), []),
    "behind the mixin": lambda: (inner_override(), []),
}


def trainer(writer=None, *callbacks, **flags):
    kind, own = WRITERS[writer]() if writer else (GaudiTrainer, [])
    options = {"callbacks": [*own, *callbacks]}
    return tiny.trainer(runs.model(), kind, options, **{**FLAGS, **flags})


def check_writer(writer):
    flags = {**BEST, "save_total_limit": 2}
    expected = runs.ending(trainer(output_dir="plain", **flags))
    signalled = runs.At(2, lambda **_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer(writer, signalled, **flags).train()
    runs.assert_same_ending(
        runs.ending(trainer(writer, **flags), resume_from_checkpoint=True), expected
    )
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-3"]
    for folder in Path("out").iterdir():
        assert (is_edited(folder), is_whole(folder)) == (True, True)
        assert {*manifest.listed_files(folder), manifest.NAME} == set(os.listdir(folder))
        assert torch.load(folder / "training_args.bin", weights_only=False).save_total_limit == 2


@pytest.mark.parametrize("writer", WRITERS)
def test_an_edited_checkpoint_resumes_and_loads_as_the_best(writer):
    check_writer(writer)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("writer", ["on_save", "_save"])
def test_and_on_two_ranks(writer):
    check_writer(writer)


@pytest.mark.parametrize("writer", ["on_save", "_save"])
def test_and_if_only_sigterm_saves(writer):
    signalled = runs.At(2, lambda **_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer(writer, signalled, save_strategy="no").train()
    assert (is_edited("out/checkpoint-2"), is_whole("out/checkpoint-2")) == (True, True)


@pytest.mark.parametrize("name", ["config.json", "note.txt", "optimizer.pt"])
def test_later_damage_is_still_found_and_the_way_out_works(name):
    trainer("on_save").train()
    runs.flip_a_bit(f"out/checkpoint-3/{name}")
    for asked in (True, "out/checkpoint-3"):
        with pytest.raises(GaudiError, match=rf"(?s){name} was altered.*on purpose, delete its"):
            trainer(max_steps=4).train(asked)
    runs.flip_a_bit(f"out/checkpoint-3/{name}")
    edit("out/checkpoint-3", "later")
    for ours in Path("out/checkpoint-3").glob("gaudi_[mr]*"):
        ours.unlink()
    assert trainer(max_steps=4).train(True).global_step == 4


def test_a_callback_may_replace_the_weights_and_delete_the_optimizer():
    def slim(folder, _):
        weights = load_file(f"{folder}/model.safetensors")
        save_file({k: w.round(decimals=2) for k, w in weights.items()}, f"{folder}/new")
        os.replace(f"{folder}/new", f"{folder}/model.safetensors")
        os.remove(f"{folder}/optimizer.pt")

    def make(made, **flags):
        options = {"callbacks": [on("on_save", slim)]}
        return made(options=options, **{**FLAGS, **BEST, "save_total_limit": None, **flags})

    expected = runs.ending(make(tiny.stock_trainer, output_dir="stock"))
    runs.assert_same_ending(runs.ending(make(tiny.trainer)), expected)
    with pytest.warns(GaudiWarning, match="holds no optimizer"):
        assert make(tiny.trainer, max_steps=4).train(True).global_step == 4


@pytest.mark.parametrize("event", ["on_evaluate", "on_save", "on_epoch_end", "on_train_end"])
def test_a_callback_may_write_into_an_earlier_checkpoint_but_hides_no_damage(event):
    def mark(_, state):
        if state.global_step == 4:
            edit(state.best_model_checkpoint)
            edit("out/checkpoint-2")

    harm = runs.At(4, lambda **_: runs.flip_a_bit("out/checkpoint-2/optimizer.pt"))
    trainer(None, on(event, mark), harm, **BEST, max_steps=4, save_total_limit=None).train()
    assert (is_edited("out/checkpoint-1"), is_whole("out/checkpoint-1")) == (True, True)
    assert "optimizer.pt was altered" in manifest.find_damage(Path("out/checkpoint-2"))
    runs.flip_a_bit("out/checkpoint-2/optimizer.pt")
    assert is_whole("out/checkpoint-2")


def test_so_may_an_evaluation_or_save_model_after_the_run():
    made = trainer(None, on("on_evaluate", lambda folder, _: edit(folder)))
    made.train()
    made.evaluate()
    assert (is_edited("out/checkpoint-3"), is_whole("out/checkpoint-3")) == (True, True)
    made.model.lm_head.weight.data += 1
    made.save_model("out/checkpoint-3")
    assert (is_edited("out/checkpoint-3"), is_whole("out/checkpoint-3")) == (False, True)


def test_a_callback_may_move_the_checkpoint_away():
    trainer(None, on("on_save", lambda folder, _: shutil.move(folder, folder[4:]))).train()
    assert os.listdir("out") == []
    assert all(is_whole(f"checkpoint-{step}") for step in (1, 2, 3))


def test_a_file_that_is_written_before_each_save_outlasts_the_second_save_of_a_step():
    def write(folder, _):
        os.makedirs(folder, exist_ok=True)
        Path(folder, "ema.pt").write_text("mine")

    for _ in range(2):
        trainer(None, on("on_step_end", write), max_steps=1).train()
        assert "ema.pt" in manifest.listed_files(Path("out/checkpoint-1"))
        assert is_whole("out/checkpoint-1")


def test_the_hub_gets_the_checkpoint_as_the_callback_left_it(monkeypatch):
    def push(_, folder):
        pushed.append((os.listdir("out"), is_edited(folder), is_whole(folder)))

    pushed = []
    monkeypatch.setattr(Trainer, "_push_from_checkpoint", push)
    made = trainer("on_save", max_steps=1, hub_strategy="checkpoint")
    made.args.push_to_hub = True
    made.train()
    assert pushed == [(["checkpoint-1"], True, True)]


@pytest.mark.without_sdk
def test_a_full_disk_leaves_nothing_of_a_subclasses_save():
    fill_disk.room = 100_000
    with pytest.raises(GaudiError, match="disk full"):  # noqa: PT012
        try:
            trainer("_save", runs.At(2, fill_disk, "on_step_end")).train()
        finally:
            empty_disk()
    assert os.listdir("out") == ["checkpoint-1"]


@pytest.mark.long(reason="it resumes from each of dozens of states")
@pytest.mark.without_sdk
@pytest.mark.parametrize(("writer", "step"), [("on_save", 1), ("on_save", 2), ("_save", 2)])
def test_a_kill_at_every_file_operation_of_such_a_save(writer, step):
    """With one checkpoint kept. A script may as well name what `get_last_checkpoint` returns."""
    expected, kills, starts = runs.ending(trainer(output_dir="whole"))[1], Kills("out"), set()
    trainer(
        writer, runs.At(step, kills.start, "on_step_end"), runs.At(step + 1, kills.stop)
    ).train()
    noting = on("on_train_begin", lambda _, state: starts.add(state.global_step))
    with pytest.warns(GaudiWarning, match="never finished|from zero"):  # noqa: PT031
        for number, _ in enumerate(kills):
            asked = (number % 2 and get_last_checkpoint("out")) or True
            found = runs.ending(trainer(writer, noting), resume_from_checkpoint=asked)
            tiny.assert_same(found[1], expected)
            assert (os.listdir("out"), is_whole("out/checkpoint-3")) == (["checkpoint-3"], True)
    assert starts == {step - 1, step}


def die_in_an_edit(folder, *_):
    Path(folder, "config.json").write_text("{")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.without_sdk
@pytest.mark.parametrize(
    ("step", "said", "named"),
    [(1, "no other. Resuming from out/checkpoint-1", False), (2, "from out/checkpoint-1", True)],
)
def test_a_kill_within_on_save(step, said, named):
    expected = runs.ending(trainer(output_dir="whole"))
    dying = on(
        "on_save", lambda folder, state: state.global_step == step and die_in_an_edit(folder)
    )
    assert runs.in_child(trainer(None, dying).train) == -signal.SIGKILL
    asked = get_last_checkpoint("out") if named else True
    with pytest.warns(GaudiWarning, match=f"checkpoint-{step} was never finished.*{said}"):
        runs.assert_same_ending(runs.ending(trainer(), resume_from_checkpoint=asked), expected)
    assert os.listdir("out") == ["checkpoint-3"]


@pytest.mark.without_sdk
def test_a_kill_while_the_first_saves_large_file_is_rewritten_gives_a_clean_start():
    edits._MOST_COPIED = 0
    assert runs.in_child(trainer(None, on("on_save", die_in_an_edit)).train) == -signal.SIGKILL
    with pytest.warns(GaudiWarning, match="never finished.*starting from zero"):
        assert trainer().train(True).global_step == 3
    assert (os.listdir("out"), is_whole("out/checkpoint-3")) == (["checkpoint-3"], True)


@pytest.mark.without_sdk
def test_a_kill_while_the_only_checkpoint_is_edited_or_saved_again():
    flags = {"eval_strategy": "steps", "eval_steps": 2}
    expected = runs.ending(trainer(output_dir="whole", **flags))
    dying = on("on_evaluate", lambda *_: die_in_an_edit("out/checkpoint-1"))
    assert runs.in_child(trainer(None, dying, **flags).train) == -signal.SIGKILL
    runs.assert_same_ending(runs.ending(trainer(**flags), resume_from_checkpoint=True), expected)

    def save_again():
        made = trainer("_save", **flags)
        made.train(True)
        made._save = die_in_an_edit
        made._save_checkpoint(made.model, None)

    assert runs.in_child(save_again) == -signal.SIGKILL
    with pytest.warns(GaudiWarning, match="Resuming from out/checkpoint-3"):
        found = runs.ending(trainer(**flags), resume_from_checkpoint=True)
    tiny.assert_same(found[1], expected[1])
