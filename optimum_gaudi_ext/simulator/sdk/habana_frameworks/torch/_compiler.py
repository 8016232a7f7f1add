"""`hpu_backend`: traces forward and backward, then runs the graphs as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from habana_frameworks.torch.utils.internal import is_lazy


def hpu_backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
    if is_lazy():
        raise RuntimeError("torch.compile needs eager mode (PT_HPU_LAZY_MODE=0).")
    return aot_autograd(fw_compiler=_runnable, bw_compiler=_runnable)(graph, example_inputs)


def _runnable(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    # Traced strides are not always those that the CPU's kernels give.
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    graph.recompile()
    return make_boxed_func(graph.forward)
