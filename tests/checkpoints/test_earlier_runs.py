"""A resume continues the run that started last in its folder, and no run costs it its inputs."""

import contextlib
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from transformers import AutoModelForCausalLM

from optimum_gaudi_ext import GaudiAccelerator, GaudiError, GaudiWarning
from optimum_gaudi_ext.checkpoints import earlier_runs
from tests.support import runs, tiny
from tests.support.kills import Kills

FLAGS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "use_cpu": True}
quiet = pytest.mark.filterwarnings("ignore::optimum_gaudi_ext.GaudiWarning")


def trainer(name, *callbacks, model=None, **flags):
    """Runs of different names start from different weights."""
    model = model or runs.model()
    model.lm_head.weight.data[0, 0] += "ABCX".index(name)
    return tiny.trainer(model, options={"callbacks": list(callbacks)}, **{**FLAGS, **flags})


def play(name, origin=None, dies_at=None, **flags):
    death = runs.At(dies_at, lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError) if dies_at else contextlib.nullcontext():
        trainer(name, death, **flags).train(origin)


def resumed(name, **flags):
    """The step that it went on from, and its ending."""
    steps = []
    made = trainer(name, **flags)
    made.add_callback(first := runs.At(0, None))
    first.on_train_begin = lambda args, state, control, **_: steps.append(state.global_step)
    ending = runs.ending(made, resume_from_checkpoint=True)
    return steps[0], ending


def unbroken(name, **flags):
    return runs.ending(trainer(name, output_dir=f"whole-{name}", **flags))


# The earlier runs, the last one, and whose weights it has.
HISTORIES = {
    "anew": ([("A",)], ("B", None), "B"),
    "anew, like the first": ([("A",)], ("A", None), "A"),
    "gone back": ([("A",)], ("B", "out/checkpoint-2"), "A"),
    "from elsewhere": ([("A",)], ("B", "whole-X/checkpoint-2"), "X"),
    "third": ([("A",), ("B", None, 3)], ("C", None), "C"),
    "back to the first": ([("A", None, 4), ("B", None, 2)], ("C", "out/checkpoint-2"), "A"),
}


def prepare(history):
    earlier, last, whose = HISTORIES[history]
    expected = unbroken(whose)
    for run in earlier:
        play(*run)
    return *last, expected


@quiet
@pytest.mark.parametrize("history", HISTORIES)
def test_a_run_that_died_before_its_first_checkpoint(history):
    name, origin, expected = prepare(history)
    play(name, origin, dies_at=3 if origin else 2)
    shutil.move("out", "moved")
    play(name, True, dies_at=3 if origin else 1, output_dir="moved")
    step, ending = resumed(name, output_dir="moved")
    assert step == (2 if origin else 0)
    runs.assert_same_ending(ending, expected)
    assert not any(path.is_symlink() for path in Path("moved").rglob("*"))
    assert Path("moved", earlier_runs.FILE).exists() == (history == "from elsewhere")


@pytest.mark.long(reason="it resumes from each of dozens of states")
@pytest.mark.without_sdk
@pytest.mark.parametrize("history", ["anew", "gone back", "from elsewhere", "third"])
def test_a_kill_at_every_file_operation_of_a_later_run(history):
    warnings.simplefilter("ignore", GaudiWarning)
    name, origin, expected = prepare(history)

    def note():
        return [file.read_bytes() for file in Path("out").glob(earlier_runs.FILE)]

    before, made, kills = note(), trainer(name, save_total_limit=1), Kills("out")
    kills.start()
    made.train(origin)
    steps = set()
    for _ in kills:
        if steps or note() != before:  # Its first write is its start.
            step, ending = resumed(name)
            runs.assert_same_ending(ending, expected)
            steps.add(step)
    assert steps == ({2, 4} if origin else {0, 2, 4})


@quiet
def test_a_damaged_checkpoint_is_not_replaced_by_an_earlier_runs():
    play("A", max_steps=1)
    play("B", dies_at=3)
    runs.flip_a_bit("out/checkpoint-2/gaudi_resume_0.json")
    with pytest.raises(GaudiError, match="is damaged"):
        resumed("B")


@quiet
def test_a_stock_trainers_checkpoints_are_an_earlier_runs_too():
    tiny.stock_trainer(runs.model(), **FLAGS).train()
    play("B", dies_at=1)
    with pytest.warns(GaudiWarning, match="only earlier runs': starting from zero"):
        assert resumed("B")[0] == 0


def test_a_run_that_was_refused_has_not_started():
    play("A", dies_at=4, save_steps=3)
    with pytest.raises(GaudiError, match="earlier run"):
        play("B", gaudi_strict=True)
    assert resumed("A", save_steps=3)[0] == 3


@quiet
def test_a_resume_is_refused_if_the_note_or_the_origin_has_changed():
    unbroken("X")
    play("A")
    play("B", "whole-X/checkpoint-2", dies_at=3)
    play("C", output_dir="whole-X")
    with pytest.raises(GaudiError, match="gone or has changed"):
        resumed("B")
    runs.flip_a_bit(Path("out", earlier_runs.FILE))
    with pytest.raises(GaudiError, match="Name the checkpoint"):
        resumed("B")
    play("A", "out/checkpoint-2", dies_at=3)
    assert resumed("A")[0] == 2


@quiet
def test_the_checkpoints_alone_tell_the_last_run_as_in_a_released_folder():
    play("A")
    play("B", dies_at=3)
    Path("out", earlier_runs.FILE).unlink()
    step, ending = resumed("B")
    assert step == 2
    runs.assert_same_ending(ending, unbroken("B"))


@pytest.mark.without_sdk(ranks=2)
def test_two_ranks_agree_on_the_last_run():
    warnings.simplefilter("ignore", GaudiWarning)
    name, origin, expected = prepare("from elsewhere")
    play(name, origin, dies_at=3)
    step, ending = resumed(name)
    assert step == 2
    runs.assert_same_ending(ending, expected)


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).iterdir()}


@quiet
@pytest.mark.parametrize("origin", [None, "out/checkpoint-1"])
def test_the_checkpoint_that_the_model_came_from_is_not_rotated_away(origin):
    play("A", max_steps=1)
    before = files("out/checkpoint-1")
    base = AutoModelForCausalLM.from_pretrained("out/checkpoint-1")
    play("B", origin, model=base, save_total_limit=1)
    assert runs.steps_in() == [1, 4]
    assert files("out/checkpoint-1") == before


@quiet
@pytest.mark.parametrize("how", ["steps", "last", "epoch", "callback", "lora", "link"])
def test_nor_is_it_written_over(how):
    play("A", max_steps=3, save_steps=3)
    before = files("out/checkpoint-3")
    Path("link").symlink_to("out/checkpoint-3")
    base = AutoModelForCausalLM.from_pretrained("link" if how == "link" else "out/checkpoint-3")
    if how == "lora":
        from peft import LoraConfig, get_peft_model

        base = get_peft_model(base, LoraConfig(r=2, fan_in_fan_out=True))
    flags = {
        "last": {"max_steps": 3},
        "epoch": {"max_steps": 3, "save_strategy": "epoch"},
        "callback": {"save_strategy": "no"},
    }.get(how, {"save_steps": 1})
    save = runs.At(3, lambda control, **_: setattr(control, "should_save", True), "on_step_end")
    made = trainer("B", save, model=base, **flags)
    with pytest.raises(GaudiError, match="loaded from out/checkpoint-3, and would write over it"):
        made.train()
    assert made.state.global_step == (3 if how == "callback" else 0)
    assert files("out/checkpoint-3") == before


@pytest.mark.without_sdk
def test_a_loop_goes_on_from_its_own_state_and_not_an_earlier_loops():
    def loop(value, saves, loads=False):
        project = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=3)
        accelerator = GaudiAccelerator(cpu=True, project_config=project)
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        model.bias.data.fill_(value)
        loaded = accelerator.load_state() if loads else None
        for _ in range(saves):
            accelerator.save_state()
        return loaded and loaded.name, model.bias.item()

    loop(1, saves=6)
    loop(2, saves=1)
    assert loop(0, saves=1, loads=True) == ("checkpoint_0", 2)
    assert loop(0, saves=5, loads=True) == ("checkpoint_1", 2)
