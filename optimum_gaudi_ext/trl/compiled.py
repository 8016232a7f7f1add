"""What TRL's trainers need in compile mode, so that each pass of a model is one graph."""

import functools
from typing import Any

import torch
from accelerate.state import AcceleratorState

from optimum_gaudi_ext.modeling import compiling


class Compiled:
    """A base class for a trainer, before TRL's."""

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.__compile = functools.lru_cache(maxsize=2)(_compile)
        # Under ZeRO-3 the head's backward pass gathers the weight, which no graph can do.
        is_gathered = getattr(self.args.deepspeed_plugin, "zero_stage", None) == 3
        if compiling.is_on(self.gaudi_plan) and not is_gathered:
            from trl.kernels import ChunkedLogProbFunction

            # It writes to slices of a buffer, which dynamo refuses and the tracer below takes.
            torch.compiler.allow_in_graph(ChunkedLogProbFunction)

    def _for_scoring(self: Any, model: Any) -> Any:
        """TRL runs the bare model as an adapter's reference, and for GRPO's old probabilities."""
        if model is not self.model or not compiling.is_on(self.gaudi_plan):
            return model
        return self.__compile(model, model.training)


def _compile(model: Any, training: bool) -> Any:
    """Regional compilation makes a copy, which keeps the `training` of that moment."""
    return compiling.for_evaluation(model, AcceleratorState().dynamo_plugin)
