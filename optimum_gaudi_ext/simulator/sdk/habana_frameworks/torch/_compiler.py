"""`hpu_backend`: traces forward and backward, then runs the graphs as they are."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.callback import callback_handler

from habana_frameworks.torch.utils.internal import is_lazy
from optimum_gaudi_ext.simulator.counts import compiler_totals, read_counts, threads_in_graph

# The backend's settings in SDK 1.19. All but one change only how a card runs a graph.
_OPTIONS = {
    *("decomposition_mode", "discard_frozen_params", "enable_allreduce_graph_split", "enable_sfg"),
    *("force_static_compile", "inference", "keep_input_mutations", "reassign_copy_"),
    *("reassign_full_copy", "reinplace_add", "remove_unnecessary_clones", "use_boxed_input"),
    *("use_compiled_recipes", "use_cpp_partitioner", "use_eager_fallback", "use_graph_freezing"),
    *("use_inplace_allreduce", "use_inplace_index_copy"),
}


def hpu_backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **keywords: Any) -> Any:
    if is_lazy():
        raise RuntimeError("torch.compile needs eager mode (PT_HPU_LAZY_MODE=0).")
    options = keywords.get("options") or {}
    if unknown := sorted(options.keys() - _OPTIONS):
        raise AttributeError(f"hpu_backend has no option {', '.join(unknown)}.")
    compiled = aot_autograd(
        fw_compiler=_runnable,
        bw_compiler=_runnable,
        keep_inference_input_mutations=options.get("keep_input_mutations", True),
    )(graph, example_inputs)
    compiler_totals.graphs += 1  # Only now, as dynamo may start again from within the compiler.
    return compiled


def _runnable(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    # Traced strides are not always those that the CPU's kernels give.
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    # It empties its list of inputs, so a backward pass frees each activation after its last use.
    graph.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    graph.recompile()

    def run(inputs: list[Any]) -> Any:
        before = read_counts().operators
        threads_in_graph.add(threading.get_ident())
        try:
            return graph.forward(inputs)
        finally:
            threads_in_graph.discard(threading.get_ident())
            compiler_totals.operators += read_counts().operators - before

    vars(run)["_boxed_call"] = True
    return run


@contextmanager
def _uncounted_tracing(*args: Any, **kwargs: Any) -> Iterator[None]:
    before = read_counts()
    try:
        with _install_callbacks(*args, **kwargs):
            yield
    finally:
        after = read_counts()
        compiler_totals.traced_operators += after.operators - before.operators
        compiler_totals.traced_reads += after.host_reads - before.host_reads


# Each compilation runs in this block. A plain callback would not outlive `torch.compiler.reset()`.
_install_callbacks = callback_handler.install_callbacks
vars(callback_handler)["install_callbacks"] = _uncounted_tracing
