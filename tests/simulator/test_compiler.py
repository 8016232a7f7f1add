"""The stand-in `hpu_backend`, and what is counted of it."""

import importlib
import itertools

import pytest
import torch

from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.simulator.counts import is_in_compiled_graph


@pytest.mark.simulated
def test_graphs_and_their_operators_are_counted_but_tracing_is_not():
    importlib.import_module("habana_frameworks.torch")
    inside = []

    @torch.library.custom_op("test::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        inside.append(is_in_compiled_graph())
        return x.clone()

    probe.register_fake(torch.empty_like)

    @torch.compile(backend="hpu_backend")
    def function(x):
        y = x.sin() * (torch.tensor(2.0, device="hpu") + 1)  # Tracing computes such constants.
        torch._dynamo.graph_break()
        return y.exp() + probe(x.detach())

    x = torch.ones(3, device="hpu", requires_grad=True)
    totals = [read_counts()]
    for _ in range(2):
        y = function(x)
        totals.append(read_counts())
        torch.autograd.grad(y, x, y)
        totals.append(read_counts())
    probe(x.detach())

    def steps(name):
        return [getattr(b, name) - getattr(a, name) for a, b in itertools.pairwise(totals)]

    assert steps("compiled_graphs") == [2, 0, 0, 0]
    assert steps("operators") == steps("compiled_operators") == steps("operators")[2:] * 2
    assert all(steps("operators"))
    assert read_counts().compiled_operators == totals[-1].compiled_operators
    assert inside == [True, True, False]


@pytest.mark.simulated
def test_it_checks_options_mutates_inside_the_graph_and_frees_activations_as_it_goes():
    importlib.import_module("habana_frameworks.torch")

    def function(x, calls):
        calls.add_(1)
        scales = [x * n for n in range(2, 10)]
        return sum(scale.sin().sum() for scale in scales)

    x, calls = torch.ones(9999, device="hpu", requires_grad=True), torch.zeros(1, device="hpu")
    with pytest.raises(Exception, match="no option max_autotune"):
        torch.compile(function, backend="hpu_backend", options={"max_autotune": True})(x, calls)

    before = read_counts()
    loss = torch.compile(function, backend="hpu_backend", options={"inference": False})(x, calls)
    after = read_counts()
    assert after.operators - before.operators == after.compiled_operators
    assert calls.item() == 1

    held = torch.hpu.memory_allocated()
    torch.hpu.reset_peak_memory_stats()
    loss.backward()
    assert torch.hpu.max_memory_allocated() - held < 2 * x.nbytes
