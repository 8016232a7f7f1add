"""`torch.ops.hpu.mixture_of_experts`, in the two overloads that have a gradient."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from habana_frameworks.torch import _device
from habana_frameworks.torch._fused import fused_operator

_MOST_EXPERTS = 64


def _mix(
    x: torch.Tensor,
    shares: torch.Tensor,
    weights: list[torch.Tensor],
    table: torch.Tensor,
    activation: str,
    first: int,
    count: int,
) -> torch.Tensor:
    total = torch.zeros(x.shape, dtype=torch.float32)
    for number in range(count):
        *gate_and_up, down = (weight.float() for weight in weights[number::count])
        tokens, ranks = torch.where(table == first + number)
        gate, up = (x[tokens].float() @ torch.cat(gate_and_up).T).chunk(2, dim=-1)
        result = (getattr(torch.nn.functional, activation)(gate) * up) @ down.T
        total = total.index_add(0, tokens, result * shares[tokens, ranks, None])
    return total.to(x.dtype)


_operator = fused_operator(
    "experts",
    ["x", "shares", "weights[]"],
    "Tensor table, str activation, int first, int count",
    _mix,
)


def _loop(x: Any, table: Any, shares: Any, lists: Any, permuted: bool, activation: str) -> Any:
    """Every expert on every token. An expert's number is its place in the lists."""
    each = shares.new_zeros(len(x), len(lists[0])).scatter_add(1, table, shares)
    total = torch.zeros_like(x)
    for number, weights in enumerate(zip(*lists, strict=True)):
        *gate_and_up, down = (weight.T if permuted else weight for weight in weights)
        gate, up = (x @ torch.cat(gate_and_up, dim=1)).chunk(2, dim=-1)
        result = (getattr(torch.nn.functional, activation)(gate) * up) @ down
        total = total + result * each[:, number, None]
    return total


def _checked(x: Any, table: Any, shares: Any, *rest: Any) -> Any:
    *lists, permuted, activation, first, last = rest
    if not (_device.LAZY or is_fake(x)):  # Only lazy mode and the compiler reach the kernel.
        return _loop(x, table, shares, lists, permuted, activation)
    count, weights = last - first + 1, [weight for one in lists for weight in one]
    rules = {
        "fp32 or bf16": x.dtype in (torch.float32, torch.bfloat16),
        "one dtype": {tensor.dtype for tensor in (shares, *weights)} == {x.dtype},
        "rows of tokens": x.dim() == 2 and table.shape == shares.shape and len(table) == len(x),
        "silu, gelu or relu": activation in ("silu", "gelu", "relu"),
        "weights for each expert of the span": set(map(len, lists)) == {count},
        f"at most {_MOST_EXPERTS} experts": count <= _MOST_EXPERTS,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise RuntimeError(f"mixture_of_experts needs {broken[0]}.")
    weights = weights if permuted else [weight.T for weight in weights]
    return _operator(x, shares, weights, table, activation, first, count)


library = torch.library.Library("hpu", "FRAGMENT")
for _name, _gate_and_up in (
    ("mixture_of_experts", "Tensor[] w1, Tensor[] w2"),
    ("mixture_of_experts.fused_weights", "Tensor[] w12"),
):
    library.define(
        f"{_name}(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
        f"{_gate_and_up}, Tensor[] w3, bool permuted_weights, str activation, int experts_min, "
        "int experts_max) -> Tensor"
    )
    library.impl(_name, _checked, "CompositeImplicitAutograd")
