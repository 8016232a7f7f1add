"""As on Accelerate's class, a DDP loop may save and load its state on the main process alone."""

import os
import time
from pathlib import Path

import pytest
import torch

from optimum_gaudi_ext import GaudiAccelerator, GaudiError, GaudiWarning
from optimum_gaudi_ext.parallel import roll_call
from tests.loops.test_accelerator import UNPADDED, Loop
from tests.support import runs, tiny


def start(dropout, **keywords):
    roll_call.PATIENCE = 0.2
    accelerator = GaudiAccelerator(**keywords)
    os.environ["LOCAL_RANK"] = "0"  # So that each rank warns.
    return Loop(accelerator, dropout, torch.optim.AdamW, UNPADDED, batch=1), accelerator


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("late", [0, 1])
def test_a_state_of_the_main_process_resumes_on_all(late):
    loop, accelerator = start(0.0, gradient_accumulation_steps=2)
    loop.run(0, 2)
    for step in (2, 3):
        if accelerator.is_main_process:
            accelerator.save_state(f"step-{step}")
        loop.run(step, step + 1)
    unbroken = loop.weights()
    accelerator.wait_for_everyone()
    assert not Path("step-2/random_states_1.pkl").exists()
    if accelerator.is_main_process:  # As a loop does to evaluate its best state.
        with pytest.warns(GaudiWarning, match="not exact"):
            accelerator.load_state("step-3")
    accelerator.wait_for_everyone()
    for step in (3, 2):  # The first lies between two updates.
        time.sleep(0.5 * (accelerator.process_index == late))
        with pytest.warns(GaudiWarning, match="not exact: only a process that called save_state"):
            accelerator.load_state(f"step-{step}")
        assert accelerator.step == step
    tiny.assert_same(loop.run(2, 4).weights(), unbroken)
    runs.on_first_rank(runs.flip_a_bit, "step-2/optimizer.bin")
    with pytest.raises(GaudiError, match=r"optimizer\.bin was altered"):
        accelerator.load_state("step-2")


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("late", [0, 1])
def test_a_process_that_comes_late_keeps_its_generators(late):
    loop, accelerator = start(0.1, cpu=True)
    torch.manual_seed(accelerator.process_index)
    if loop.run(0, 1).accelerator.is_main_process:
        accelerator.save_state("state")
    for step in (1, 2):
        loop.run(step, step + 1)
        time.sleep(0.5 * (accelerator.process_index == late))
        accelerator.save_state("state")
    unbroken = loop.run(3, 5).weights()
    accelerator.load_state("state")
    tiny.assert_same(loop.run(3, 5).weights(), unbroken)
    if loop.accelerator.is_main_process:  # It must leave no generators of the earlier step.
        accelerator.save_state("state")
        assert not Path("state/random_states_1.pkl").exists()
