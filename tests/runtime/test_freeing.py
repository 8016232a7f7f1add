"""With the garbage collector off, nothing that was dropped piles up on the card."""

import gc

import pytest
import torch

from tests.modeling.test_generation import generated, on_the_card, prompts
from tests.support import runs, tiny
from tests.training.test_search import search, searcher

LAZY = tiny.MODES["lazy"]
GRAPHS = {**LAZY, "use_hpu_graphs_for_training": True, "use_hpu_graphs_for_inference": True}
COMPILING = pytest.mark.long(reason="each trial or trainer compiles its model anew")
SETUPS = [
    {"use_lazy_mode": False},
    LAZY,
    GRAPHS,
    pytest.param(tiny.MODES["compile"], marks=COMPILING),
]


def held_at_the_first_step():
    held = []
    return held, runs.At(1, lambda **_: held.append(torch.hpu.memory_allocated()))


@pytest.mark.hpu
def test_generating_under_hpu_graphs():
    tiny.arguments(**LAZY)
    model, held = on_the_card(tiny.model("llama")), []
    gc.disable()
    for _ in range(3):
        generated(model, prompts(), max_new_tokens=3, hpu_graphs=True)
        held.append(torch.hpu.memory_allocated())
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert held[0] == held[1] == held[2] < 1.05 * weights


@pytest.mark.hpu
@pytest.mark.parametrize("flags", SETUPS)
def test_the_trials_of_a_search_also_after_a_pruned_one(flags):
    trainer = searcher(use_habana=True, max_steps=2, **flags)
    held, callback = held_at_the_first_step()
    trainer.add_callback(callback)
    gc.disable()
    search(trainer, lambda trial: {})
    assert held[1] == held[2] < 1.1 * held[0]


@pytest.mark.hpu
@pytest.mark.parametrize("flags", SETUPS)
def test_a_trainer_after_one_that_was_deleted(flags):
    gc.disable()
    (held, callback), made = held_at_the_first_step(), []
    for _ in range(2):
        tiny.arguments(**flags)
        trainer = tiny.trainer(tiny.model("llama"), max_steps=1, **flags)
        made.append(torch.hpu.memory_allocated())
        trainer.add_callback(callback)
        trainer.train()
        trainer.evaluate()
        del trainer
    assert made[1] < 1.1 * made[0]
    assert held[1] < 1.1 * held[0]
