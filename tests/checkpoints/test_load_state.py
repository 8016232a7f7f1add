"""`GaudiAccelerator.load_state` runs no code from a file, and hooks may write into a state."""

import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator

from optimum_gaudi_ext import GaudiAccelerator, GaudiError
from tests.checkpoints.test_damage import Planted
from tests.support import runs


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def prepared(holder, kind=GaudiAccelerator):
    accelerator, model = kind(cpu=True), torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.register_for_checkpointing(holder)
    return accelerator


@pytest.mark.without_sdk
def test_a_custom_object_runs_no_code_unless_the_user_trusts_it():
    for kind in (GaudiAccelerator, Accelerator):
        prepared(Holder(Planted()), kind).save_state(kind.__name__)
        with pytest.raises(GaudiError, match=r"custom_checkpoint_0.pkl .*weights_only.*mkdir"):
            prepared(Holder()).load_state(kind.__name__)
    assert not os.path.exists("planted")
    prepared(Holder()).load_state("Accelerator", load_kwargs={"weights_only": False})
    assert os.path.exists("planted")


@pytest.mark.without_sdk
def test_nor_does_any_other_file_of_a_stock_state():
    names = ("optimizer.bin", "scheduler.bin", "random_states_0.pkl", "custom_checkpoint_0.pkl")
    for name in names:
        for write in (torch.save, lambda value, file: file.write_bytes(pickle.dumps(value))):
            prepared(Holder(), Accelerator).save_state("state")
            write(Planted(), Path("state", name))
            with pytest.raises(GaudiError, match=f"{name} can't be read"):
                prepared(Holder()).load_state("state")
    assert not os.path.exists("planted")


@pytest.mark.without_sdk
def test_plain_data_loads_and_so_do_the_classes_that_the_user_allows():
    numbers = [np.float64(0.5), np.int32(3), np.arange(3.0), random.getstate(), {1, 2}]
    prepared(Holder([*numbers, torch.ones(2), Holder(7)])).save_state("state")
    torch.serialization.add_safe_globals([Holder])
    for _ in range(2):
        prepared(holder := Holder()).load_state("state")
    np.testing.assert_equal(holder.value[:5], numbers)
    assert (holder.value[5].tolist(), holder.value[6].value) == ([1, 1], 7)


@pytest.mark.without_sdk
def test_a_hook_may_write_into_the_folder_that_it_is_given_or_into_the_named_one():
    def hook(models, weights, folder):
        Path(folder, "given.txt").write_text("mine")
        Path("state/named.txt").write_text("mine")

    accelerator = prepared(Holder())
    accelerator.register_save_state_pre_hook(hook)
    for _ in range(2):
        accelerator.save_state("state")
        accelerator.load_state("state")
        assert {"given.txt", "named.txt"} <= set(os.listdir("state"))
    runs.flip_a_bit("state/given.txt")
    with pytest.raises(GaudiError, match=r"given\.txt was altered.*on purpose"):
        accelerator.load_state("state")
