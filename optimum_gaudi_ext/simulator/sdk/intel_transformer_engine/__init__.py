"""The shape of Intel's Transformer Engine, with no `LayerNorm`. It does no fp8 arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from intel_transformer_engine import distributed, recipe

__all__ = ["Linear", "distributed", "fp8_autocast", "recipe"]

_recipes: list[recipe.DelayedScaling | None] = [None]


@contextmanager
def fp8_autocast(
    enabled: bool = False, fp8_recipe: recipe.DelayedScaling | None = None
) -> Iterator[None]:
    _recipes.append((fp8_recipe or recipe.DelayedScaling()) if enabled else None)
    try:
        yield
    finally:
        _recipes.pop()


class Linear(torch.nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        params_dtype: torch.dtype = torch.float32,
        skip_weight_param_allocation: bool = False,
        minimize_memory: bool = False,
    ) -> None:
        super().__init__()
        if skip_weight_param_allocation:
            raise NotImplementedError("The simulator's layers hold their own weights.")
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, in_features, dtype=params_dtype)
        self.weight = torch.nn.Parameter(zeros)
        self.bias = torch.nn.Parameter(zeros[:, 0].clone()) if bias else None
        self.run_cnt = 0  # The steps that its scales have advanced by.
        self._awaits_recomputation = False

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        recomputed = self._awaits_recomputation and torch.is_grad_enabled()
        self._awaits_recomputation = distributed.checkpointed and not torch.is_grad_enabled()
        self.run_cnt += not recomputed
        return torch.nn.functional.linear(inp, self.weight, self.bias)
