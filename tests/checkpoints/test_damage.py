"""Damaged checkpoints, and those that others wrote."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum_gaudi_ext import GaudiError, GaudiWarning
from tests.checkpoints.test_whole_saves import BEST
from tests.parallel.test_fsdp import with_lora
from tests.support import runs, tiny

FLAGS = {"max_steps": 3, "use_cpu": True, **runs.EVERY_STEP}
HARMS = {
    "flipped": runs.flip_a_bit,
    "truncated": lambda file: os.truncate(file, os.path.getsize(file) // 2),
    "missing": os.remove,
}
STORED = Path(__file__).parents[1] / "stored" / "checkpoint-format-1"


def trainer(make=tiny.trainer, **flags):
    return make(runs.model(), **{**FLAGS, **flags})


def test_each_damaged_file_is_named_and_passed_over():
    expected, refusing = runs.ending(trainer()), trainer()
    harms = list(HARMS.values())
    for file in sorted(Path("out/checkpoint-3").iterdir()):
        whole = file.read_bytes()
        harms.append(harms.pop(0))  # The last one stays, for the resume.
        for harm in harms:
            file.write_bytes(whole)
            harm(file)
            with pytest.raises(GaudiError, match=rf"not intact: .*checkpoint-3/{file.name}"):
                refusing.train("out/checkpoint-3")
        with pytest.warns(GaudiWarning, match=rf"checkpoint-3/{file.name}.*from out/checkpoint-2"):
            found = runs.ending(trainer(), resume_from_checkpoint=True)
        runs.assert_same_ending(found, expected)


def test_if_all_are_damaged_nothing_is_touched():
    trainer(max_steps=2).train()
    for step in (1, 2):
        runs.flip_a_bit(f"out/checkpoint-{step}/optimizer.pt")
    with pytest.raises(GaudiError, match=r"(?s)Every checkpoint .*-2/optimizer.pt.*-1/optimizer"):
        trainer().train(resume_from_checkpoint=True)
    assert runs.steps_in() == [1, 2]


def test_a_damaged_checkpoint_does_not_push_a_whole_one_out():
    trainer(max_steps=4, save_steps=2).train()
    os.remove("out/checkpoint-4/optimizer.pt")
    with pytest.warns(GaudiWarning, match="passed over"):
        trainer(save_total_limit=2).train(resume_from_checkpoint=True)
    assert runs.steps_in() == [2, 3]


def test_a_damaged_best_checkpoint_is_not_loaded():
    made = trainer(**BEST)
    made.add_callback(runs.At(3, lambda **_: runs.flip_a_bit("out/checkpoint-1/model.safetensors")))
    with pytest.raises(GaudiError, match=r"checkpoint-1/model\.safetensors was altered"):
        made.train()


def test_the_best_checkpoint_is_checked_on_resuming_but_only_for_its_weights():
    trainer(**BEST, max_steps=2).train()
    runs.flip_a_bit("out/checkpoint-1/optimizer.pt")
    trainer(**BEST).train(resume_from_checkpoint=True)
    runs.flip_a_bit("out/checkpoint-1/model.safetensors")
    with pytest.warns(GaudiWarning, match="best model can't"), pytest.raises(GaudiError):
        trainer(**BEST).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("digit", ["0", "3"])
def test_an_altered_format_number_is_damage(digit):
    trainer().train()
    file = Path("out/checkpoint-3/gaudi_manifest.json")
    file.write_text(file.read_text().replace('"format": 1', f'"format": {digit}'))
    with pytest.warns(GaudiWarning, match="checkpoint-3/gaudi_manifest.json was altered"):
        trainer().train(resume_from_checkpoint=True)


def test_a_later_format_is_not_taken_for_damage():
    trainer().train()
    Path("out/checkpoint-3/gaudi_manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(GaudiError, match=r"format 2.*Upgrade"):
        trainer().train(resume_from_checkpoint=True)


@pytest.mark.without_sdk(ranks=2)
def test_on_disks_of_their_own_all_ranks_pick_the_same():
    folder = f"disk{os.environ['RANK']}"

    tiny.GaudiTrainingArguments.should_save = True  # As --save_on_each_node does on two machines.
    expected = runs.ending(trainer(output_dir=folder))
    runs.on_first_rank(runs.flip_a_bit, "disk1/checkpoint-3/rng_state_1.pth")
    again = trainer(output_dir=folder)
    os.environ["LOCAL_RANK"] = "0"  # So that each rank warns.
    with pytest.warns(
        GaudiWarning, match=rf"disk1/checkpoint-3/rng_state_1.*{folder}/checkpoint-2"
    ):
        runs.assert_same_ending(runs.ending(again, resume_from_checkpoint=True), expected)


def test_the_stock_trainer_and_ours_resume_from_each_other():
    expected = runs.ending(trainer(tiny.stock_trainer, output_dir="stock"))[1]
    trainer().train()
    for make, folder in ((tiny.stock_trainer, "out"), (tiny.trainer, "stock")):
        made = trainer(make, output_dir="next")
        found = runs.ending(made, resume_from_checkpoint=f"{folder}/checkpoint-1")[1]
        tiny.assert_same(found, expected)
    tiny.assert_same(
        AutoModelForCausalLM.from_pretrained("out/checkpoint-3").state_dict(), expected
    )


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        *(("optimizer.pt", harm) for harm in HARMS),
        ("model.safetensors", "truncated"),
        ("model.safetensors", "missing"),
        ("rng_state.pth", "missing"),
        ("trainer_state.json", "truncated"),
        ("trainer_state.json", "missing"),
    ],
)
def test_damage_in_a_stock_checkpoint(name, harm):
    expected = runs.ending(trainer(tiny.stock_trainer))[1]
    HARMS[harm](f"out/checkpoint-3/{name}")
    with pytest.warns(GaudiWarning, match=rf"checkpoint-3.*{name}.*from out/checkpoint-2"):
        tiny.assert_same(runs.ending(trainer(), resume_from_checkpoint=True)[1], expected)


def test_stocks_unfinished_first_save_is_no_checkpoint():
    trainer(tiny.stock_trainer, max_steps=1).train()
    os.remove("out/checkpoint-1/trainer_state.json")
    with pytest.warns(GaudiWarning, match="never finished.*starting from zero"):
        assert trainer().train(resume_from_checkpoint=True).global_step == 3


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


@pytest.mark.parametrize(
    ("content", "protocol", "why"),
    [({}, 4, "protocol 4.*--use_lazy_mode"), (Planted(), 2, "mkdir")],
)
def test_a_pickle_that_is_not_safe_is_refused_with_the_reason(content, protocol, why):
    trainer(tiny.stock_trainer).train()
    torch.save({"state": content}, "out/checkpoint-3/optimizer.pt", pickle_protocol=protocol)
    with pytest.raises(GaudiError, match=rf"optimizer.pt can't be read with weights_only.*{why}"):
        trainer().train(resume_from_checkpoint=True)
    assert not os.path.exists("planted")


@pytest.mark.simulated
def test_optimum_habanas_layout_of_the_optimizer():
    """It leaves LoRA's empty group out, and counts steps in the group alone."""

    def make(**flags):
        tiny.arguments(**flags)
        return tiny.trainer(with_lora(tiny.model("llama")), **runs.EVERY_STEP, **flags)

    expected = runs.ending(make())[1]
    checkpoint = Path(shutil.copytree("out/checkpoint-2", "theirs"))
    for ours in checkpoint.glob("gaudi_[mr]*"):
        ours.unlink()
    optimizer, scheduler = (torch.load(checkpoint / f"{n}.pt") for n in ("optimizer", "scheduler"))
    del optimizer["param_groups"][1], scheduler["base_lrs"][1], scheduler["lr_lambdas"][1]
    for state in optimizer["state"].values():
        state["step"] = 0
    torch.save(optimizer, checkpoint / "optimizer.pt")
    torch.save(scheduler, checkpoint / "scheduler.pt")
    tiny.assert_same(runs.ending(make(), resume_from_checkpoint="theirs")[1], expected)
    with_torchs = make(optim="adamw_torch")
    with_torchs.train("theirs")
    assert {int(state["step"]) for state in with_torchs.optimizer.state.values()} == {4}


def stored_run(**flags):
    """Format 1's checkpoint was written by this run, at its step 5."""
    torch.manual_seed(0)
    config = tiny.GPT2Config(vocab_size=64, n_embd=4, n_layer=1, n_head=1, n_positions=12)
    model = AutoModelForCausalLM.from_config(config)
    flags = {"max_steps": 8, "logging_steps": 2, "optim": "adamw_torch", "use_cpu": True, **flags}
    made = tiny.trainer(model, options={"train_dataset": runs.Noisy()}, **flags)
    # Its losses were divided by stock's count, which for GPT-2 has each row's first label too.
    made._get_num_items_in_batch = functools.partial(tiny.Trainer._get_num_items_in_batch, made)
    return made


def test_format_1_opens():
    found = runs.ending(stored_run(), resume_from_checkpoint=str(STORED / "checkpoint-5"))[0]
    losses = [log["loss"] for log in found["logs"] if "loss" in log]
    assert losses == pytest.approx(json.loads((STORED / "losses.json").read_text()), abs=1e-5)
