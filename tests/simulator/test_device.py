"""The simulated device, against the CPU and against what the SDK is documented to do."""

import copy
import dataclasses
import importlib
import inspect
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny

LAZY = {"PT_HPU_LAZY_MODE": "1"}


def load_sdk(module=""):
    return importlib.import_module(f"habana_frameworks.torch{module}")


def counted(function):
    before = dataclasses.asdict(read_counts())
    function()
    return {name: value - before[name] for name, value in dataclasses.asdict(read_counts()).items()}


def out_and_resize(x):
    out = x.new_empty(0)
    torch.add(x, 1, out=out)
    return out.resize_(2, 4)


def write_through_a_view(x):
    x = x.clone()
    x.t()[1:].mul_(2)
    return x


@pytest.mark.simulated
def test_operators_give_the_cpus_bits():
    load_sdk()
    host = torch.randn(4, 4)
    for function in (
        lambda x: F.conv2d(x[None, None], x[None, None, :2, :2]),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
        lambda x: F.silu(F.layer_norm(x, [4])),
        lambda x: x[torch.tensor([0, 2])] * torch.tensor(2.0),
        lambda x: torch.cat([x, x]).sort(0).values[x.new_ones(8, dtype=torch.bool)],
        write_through_a_view,
    ):
        results = []
        for device in ("cpu", "hpu"):
            x = host.to(device, copy=True).requires_grad_()
            y = function(x)
            y.square().sum().backward()
            assert y.device.type == x.grad.device.type == device
            results.append((y.cpu(), x.grad.cpu()))
        tiny.assert_same(*results)
    tiny.assert_same(out_and_resize(host.to("hpu")).cpu(), out_and_resize(host))


@pytest.mark.simulated
def test_products_of_16_bit_floats_are_the_cpus_fp32_products_rounded_once():
    load_sdk()
    torch.manual_seed(0)

    def with_gradients(product, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = product(*inputs)
        return [result, *torch.autograd.grad(result, inputs, torch.ones_like(result))]

    for dtype in (torch.bfloat16, torch.float16):
        host = list(torch.randn(3, 4, 256, 256).to(dtype))
        wide, device = [x.float() for x in host], [x.to("hpu") for x in host]
        for product in (
            lambda a, b, c: a[0].mm(b[0].t()),
            lambda a, b, c: torch.mm(a[0], b[0], out=c.new_empty(0)),
            lambda a, b, c: c[0].clone().addmm_(a[0], b[0], alpha=0.3),
            lambda a, b, c: torch.addbmm(c[0], a, b),
            lambda a, b, c: a.bmm(b),
            lambda a, b, c: F.scaled_dot_product_attention(a[None], b[None], c[None]),
        ):
            tiny.assert_same(product(*device).cpu(), product(*wide).to(dtype))
        for product in (
            lambda a, b, c: F.linear(a, b[0], c[0, 0]),
            lambda a, b, c: torch.baddbmm(c, a, b),
            lambda a, b, c: F.conv1d(a, b[:3].permute(1, 2, 0), c[0, 0]),
        ):
            found, expected = with_gradients(product, device), with_gradients(product, wide)
            tiny.assert_same([x.cpu() for x in found], [x.to(dtype) for x in expected])

        # Attention's backward pass starts from its rounded result.
        found, expected = (
            with_gradients(F.scaled_dot_product_attention, [x[None] for x in inputs])
            for inputs in (device, wide)
        )
        tiny.assert_same([x.cpu() for x in found], [x.to(dtype) for x in expected], tolerance=0.02)


@pytest.mark.simulated
def test_it_is_as_strict_as_a_card():
    load_sdk()
    host, device = torch.ones(2), torch.ones(2, device="hpu")
    for mistake, message in (
        (lambda: device + host, "same device"),
        (lambda: torch.cat([device, host]), "same device"),
        (lambda: host.add_(device), "same device"),
        (lambda: device[None].bfloat16().mm(device[:, None]), "same dtype"),
        (lambda: torch.ones(1, device="hpu:1"), "one card"),
        (lambda: device.to(torch.complex64), "complex"),
        (lambda: torch.rand(1, device="hpu", generator=torch.Generator()), "'hpu' generator"),
        (lambda: torch.hpu.get_rng_state(1), "one card"),
        (lambda: torch.hpu.set_rng_state_all([]), "one HPU generator"),
    ):
        with pytest.raises(RuntimeError, match=message):
            mistake()
    assert not hasattr(torch.hpu, "empty_cache")


@pytest.mark.simulated
def test_mode_and_lists_are_fixed_at_load_and_lines_are_not_trimmed():
    Path("ops").write_bytes(b"sin\ncos\r\nexp\n")
    os.environ["PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"] = "ops"
    internal = load_sdk(".utils.internal")
    Path("ops").write_text("mm\n")
    os.environ.update(LAZY)
    x = torch.ones(2, 2, device="hpu")
    with torch.autocast("hpu", dtype=torch.bfloat16):
        lowered = [y.dtype == torch.bfloat16 for y in (x.sin(), x.exp(), x.cos(), x.mm(x))]
        assert x.bfloat16().log().dtype == x.sin_().dtype == torch.float32
    assert lowered == [True, True, False, False]
    assert not internal.is_lazy()


@pytest.mark.simulated
def test_a_load_after_torch_looked_for_an_accelerator_comes_too_late():
    torch.accelerator.current_accelerator()
    load_sdk()
    loss = torch.ones(1, device="hpu", requires_grad=True).sin().sum()
    with pytest.raises(RuntimeError, match="Cannot access accelerator"):
        loss.backward()


@pytest.mark.simulated
def test_the_device_has_its_own_generator():
    load_sdk()
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.hpu.get_rng_state()

    def draw():
        x = torch.rand(64, device="hpu")
        return torch.native_dropout(x, 0.5, True)[0].cpu()

    first = draw()
    assert not torch.equal(draw(), first)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.hpu.set_rng_state(state)
    assert torch.equal(draw(), first)


@pytest.mark.simulated
def test_memory_is_counted_and_tensors_copy_save_and_pin():
    load_sdk()
    x = torch.arange(1000.0, device="hpu")
    torch.save(x, "x.pt")
    for other in (copy.deepcopy(x), torch.load("x.pt")):
        assert other.device == x.device
        assert torch.equal(other, x)
    del other
    assert (torch.hpu.memory_allocated(), torch.hpu.max_memory_allocated() > 4000) == (4000, True)
    assert torch.ones(3).pin_memory().is_pinned()


@pytest.mark.simulated(env=LAZY)
def test_host_reads_are_counted():
    load_sdk()
    x, index = torch.ones(4, device="hpu"), torch.ones(4, dtype=torch.long, device="hpu")
    mask = x > 0
    reads = (
        *(x.cpu, x.tolist, x.nonzero, x.unique, torch.hpu.synchronize),
        *(lambda: x[0].item(), lambda: bool(mask.all()), lambda: x[mask]),
        *(lambda: x.repeat_interleave(index), lambda: torch.equal(x, x)),
    )
    others = (
        *(lambda: x[index], lambda: torch.ones(2).to("hpu"), lambda: x.masked_fill(mask, 0)),
        lambda: x.repeat_interleave(index, output_size=4),
    )
    assert [counted(read)["host_reads"] for read in reads] == [1] * len(reads)
    assert [counted(other)["host_reads"] for other in others] == [0] * len(others)


@pytest.mark.simulated(env=LAZY)
def test_a_graph_is_new_only_if_its_shapes_or_operators_are():
    core = load_sdk(".core")

    def step(length, operator=torch.sin):
        counts = counted(
            lambda: (operator(torch.zeros(length).to("hpu").view(-1)), core.mark_step())
        )
        return counts["operators"], counts["graph_cuts"], counts["distinct_graphs"]

    assert [step(2), step(2), step(3), step(3, torch.cos)] == [(1, 1, n) for n in (1, 0, 1, 1)]
    assert counted(core.mark_step)["graph_cuts"] == 0


@pytest.mark.simulated(env=LAZY)
def test_lazy_mode_saves_with_protocol_4_and_does_not_compile():
    load_sdk()
    torch.save({"x": torch.ones(1, device="hpu")}, "x.pt")
    assert torch.load("x.pt", weights_only=True)["x"].device.type == "cpu"
    assert b"\x80\x04\x95" in Path("x.pt").read_bytes()[:200]
    with pytest.raises(Exception, match="needs eager mode"):
        torch.compile(torch.sin, backend="hpu_backend")(torch.ones(1, device="hpu"))


@pytest.mark.simulated
def test_fused_adamw_has_the_sdks_signature_arithmetic_and_step_count():
    fused_adamw = load_sdk(".hpex.optimizers").FusedAdamW
    defaults = {p.name: p.default for p in inspect.signature(fused_adamw).parameters.values()}
    assert list(defaults.items())[1:] == [
        *(("lr", 1e-3), ("betas", (0.9, 0.999)), ("eps", 1e-6), ("weight_decay", 0.0)),
        *(("bias_correction", True), ("moments_dtype", None)),
    ]
    weight = torch.nn.Parameter(torch.ones(1, device="hpu"))
    weight.grad = torch.ones(1, device="hpu")
    optimizer = fused_adamw([weight], lr=0.1, eps=0.5, weight_decay=0.5)
    optimizer.step()
    assert weight.item() == pytest.approx(0.95 - 0.1 / (1 + 0.5 / 0.001**0.5))
    assert (optimizer.param_groups[0]["step"], optimizer.state[weight]["step"]) == (1, 0)


@pytest.mark.simulated
def test_fused_clipping_returns_the_norm_before_clipping():
    fused_clip_norm = load_sdk(".hpex.normalization").FusedClipNorm
    weight = torch.nn.Parameter(torch.ones(2, device="hpu"))
    assert fused_clip_norm([weight], 1).clip_norm([weight]).device.type == "cpu"
    weight.grad = torch.tensor([3.0, 4.0], device="hpu")
    assert fused_clip_norm([weight], 1).clip_norm([weight]).tolist() == [5]
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
