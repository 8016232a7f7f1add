"""What the simulator counts within a trainer's steps."""

import re

import torch
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from optimum_gaudi_ext.simulator import read_counts

_DDPS_OWN = "set_runtime_stats_and_log|DistributedDataParallel|Attempt to trace generator"


def breaks():
    """Dynamo's causes, but for those of DDP's own `forward`."""
    causes = [*counters["graph_break"], *counters["unimplemented"]]
    return [cause for cause in causes if not re.search(_DDPS_OWN, cause)]


def compiled_share(before):
    """Of the operators since these counts."""
    now = read_counts()
    compiled = now.compiled_operators - before.compiled_operators
    return compiled / (now.operators - before.operators)


class InSteps(TrainerCallback):
    """Add it to a trainer. `peaks` are the bytes above those held when each step began."""

    def __init__(self, trainer):
        self.reads, self.graphs, self.peaks = [], [], []
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        torch.hpu.reset_peak_memory_stats()
        self._before, self._held = read_counts(), torch.hpu.memory_allocated()

    def on_pre_optimizer_step(self, *_, **__):
        self.peaks.append(torch.hpu.max_memory_allocated() - self._held)

    def on_step_end(self, *_, **__):
        now = read_counts()
        self.reads.append(now.host_reads - self._before.host_reads)
        self.graphs.append(now.distinct_graphs - self._before.distinct_graphs)
