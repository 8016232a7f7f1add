"""Lets TRL's chunked head, which every loss but the reward model's goes through, compile whole."""

from typing import Any

import torch

from optimum_gaudi_ext.modeling import compiling


class TraceableHead:
    """A base class for a trainer, before TRL's."""

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        # Under ZeRO-3 its backward pass gathers the weight, which no graph can do.
        is_gathered = getattr(self.args.deepspeed_plugin, "zero_stage", None) == 3
        if compiling.is_on(self.gaudi_plan) and not is_gathered:
            from trl.kernels import ChunkedLogProbFunction

            # It writes to slices of a buffer. Dynamo refuses that, and the tracer below it does not.
            torch.compiler.allow_in_graph(ChunkedLogProbFunction)
