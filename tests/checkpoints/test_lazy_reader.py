"""Resuming in lazy mode, where the SDK has its own reader for `weights_only`."""

import collections
import io
import os
import pickle
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator

from optimum_gaudi_ext import GaudiAccelerator, GaudiError
from optimum_gaudi_ext.runtime.reading import in_protocol_2
from tests.checkpoints.test_damage import Planted
from tests.checkpoints.test_load_state import Holder
from tests.support import runs, tiny


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_rewritten_pickle_holds_the_same_and_torchs_reader_takes_it(protocol):
    shared, name = [1.5, None, -(2**70)], "collections"
    texts = [name, "OrderedDict", "é\ud800\n" * 30_000, *map(str, range(300)), name]
    mappings = [collections.OrderedDict(a=name), collections.Counter([1]), {name: name}]
    value = [texts, mappings, shared, shared, (b"", bytes(range(256))), random.getstate(), 1j]
    rewritten = in_protocol_2(pickle.dumps(value, protocol))
    found = torch._weights_only_unpickler.load(io.BytesIO(rewritten)) if protocol > 2 else None
    for one in filter(None, [found, pickle.loads(rewritten)]):
        assert one == value
        assert one[2] is one[3]


@pytest.mark.hpu
def test_the_stock_trainers_checkpoint_resumes_and_runs_no_code():
    flags = {"max_steps": 3, "optim": "adamw_torch", **runs.EVERY_STEP}
    tiny.arguments(use_lazy_mode=True)

    def trainer(make=tiny.trainer, **more):
        return make(tiny.model(dropout=0.1), **flags, **more)

    expected = runs.ending(trainer(tiny.stock_trainer))[1]
    with open("out/checkpoint-1/rng_state.pth", "rb") as file:
        assert b"\x80\x04\x95" in file.read(200), "pickle protocol 4"
    ours = {"use_lazy_mode": True, "output_dir": "next", "attn_implementation": "sdpa"}
    found = runs.ending(trainer(**ours), resume_from_checkpoint="out/checkpoint-1")[1]
    tiny.assert_same(found, expected, tolerance=1e-4)

    for planted in (Planted(), [{1}, Planted()]):  # A set leaves the file to the SDK's reader.
        torch.save({"state": planted}, "out/checkpoint-2/optimizer.pt")
        with pytest.raises(GaudiError, match=r"optimizer.pt can't be read .*mkdir"):
            trainer(**ours).train(resume_from_checkpoint="out/checkpoint-2")
    assert not os.path.exists("planted")


@pytest.mark.hpu
def test_a_loop_gets_its_generators_and_numpys_values_back():
    """Accelerate goes on without the generators if their file is refused."""
    accelerator = GaudiAccelerator(use_lazy_mode=True)
    accelerator.register_for_checkpointing(holder := Holder())
    torch.serialization.add_safe_globals([Holder])
    for save in (GaudiAccelerator.save_state, Accelerator.save_state):
        holder.value = [np.arange(3.0), Holder(torch.bfloat16)]
        save(accelerator, save.__qualname__)
        expected, holder.value = (np.random.rand(), random.random(), torch.rand(())), None
        accelerator.load_state(save.__qualname__)
        assert (np.random.rand(), random.random(), torch.rand(())) == expected
        assert (holder.value[0].tolist(), holder.value[1].value) == ([0, 1, 2], torch.bfloat16)
