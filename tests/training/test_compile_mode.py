import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from tests.support import tiny

COMPILE = {"torch_compile": True, **tiny.SGD}


@pytest.mark.hpu
@pytest.mark.parametrize("flag", ["use_regional_compilation", "use_compiled_autograd"])
@pytest.mark.sampled(every=2)
def test_results_and_saved_names_are_those_of_an_uncompiled_run(flag):
    trainer = tiny.trainer(tiny.model("llama"), **COMPILE, **{flag: True}, save_strategy="steps")
    found = tiny.outcome(trainer)
    if flag == "use_compiled_autograd":
        assert counters["compiled_autograd"]["captures"] > 0
    else:
        blocks = trainer.model_wrapped.model.layers
        assert all(isinstance(block, torch._dynamo.OptimizedModule) for block in blocks)
    assert counters["stats"]["unique_graphs"] > 0
    expected = tiny.on_cpu(tiny.model("llama"), **tiny.SGD)
    tiny.assert_same(found, expected, tolerance=1e-5)
    assert load_file("out/checkpoint-4/model.safetensors").keys() == expected["weights"].keys()


@pytest.mark.hpu
@pytest.mark.parametrize(("steps", "compiles"), [(1, False), (2, True)])
def test_the_first_micro_batch_can_run_uncompiled(steps, compiles):
    tiny.trainer(**COMPILE, compile_from_sec_iteration=True, max_steps=steps).train()
    assert bool(counters["stats"]["unique_graphs"]) == compiles


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, values):
        return {"loss": (values * self.weight).sum()}


@pytest.mark.hpu
@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (False, 4), (None, 2)])
def test_compile_dynamic(dynamic, graphs):
    options = {"train_dataset": [{"values": [1.0] * length} for length in (2, 3, 4, 5)]}
    flags = {"compile_dynamic": dynamic, "per_device_train_batch_size": 1}
    tiny.trainer(Scale(), options=options, **COMPILE, **flags).train()
    assert counters["stats"]["unique_graphs"] == graphs
