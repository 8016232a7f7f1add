"""What Intel's Python layer does to torch. These pass on that layer's own files too."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.simulator.test_device import LAZY, counted, load_sdk
from tests.support import tiny


@pytest.mark.simulated(env=LAZY)
def test_lazy_mode_hooks_each_child_and_never_frees_a_parameter():
    early = torch.nn.Sequential(torch.nn.ReLU())
    load_sdk()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model[1].weight = before = model[0].weight
    assert [len(one._forward_hooks) for one in (early[0], model, *model)] == [0, 0, 1, 1]
    (hook,) = model[1]._forward_pre_hooks.values()
    assert hook.__module__ == "habana_frameworks.torch.core.torch_overwrites"
    assert model[1].custom_name == "1"
    assert type(before).__name__ == "HabanaParameterWrapper"

    model.to("hpu").to("hpu")
    assert model[0].weight is model[1].weight is not before
    assert before.device.type == (before * 2).device.type == "hpu"
    with torch.no_grad():
        before.zero_()
    assert model[0].weight.any(), "it forwards to a copy"
    size = sum(weight.nbytes for weight in model.parameters())
    del model, before
    gc.collect()
    assert torch.hpu.memory_allocated() >= size


@pytest.mark.simulated(env=LAZY)
def test_the_lazy_reader_ignores_safe_globals():
    load_sdk()
    for protocol in (2, 4):
        torch.save(np.ndarray, "x.pt", pickle_protocol=protocol)
        with (
            torch.serialization.safe_globals([np.ndarray]),
            pytest.raises(RuntimeError, match=r"numpy\.ndarray"),
        ):
            torch.load("x.pt", weights_only=True)


@pytest.mark.simulated
def test_recomputation_draws_the_same_masks():
    load_sdk()
    for reentrant in (False, True):
        x = torch.ones(64, device="hpu", requires_grad=True)
        y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=reentrant)
        y.sum().backward()
        tiny.assert_same(x.grad.cpu(), y.detach().cpu())


@pytest.mark.simulated(env=LAZY)
def test_a_graph_keeps_its_module_alive_and_a_capture_for_training_waits():
    load_sdk()
    gc.disable()
    x = torch.ones(2, device="hpu")
    module = weakref.ref(torch.hpu.wrap_in_hpu_graph(torch.nn.ReLU()))
    assert module() is not None
    model = torch.hpu.ModuleCacher()(torch.nn.Linear(2, 2).to("hpu"))
    assert [counted(lambda: model(x))["host_reads"] for _ in range(2)] == [3, 0]
    assert module() is None
