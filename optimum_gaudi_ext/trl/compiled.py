"""What TRL's trainers need in compile mode, so that each pass of a model is one graph."""

import functools
from typing import Any

from accelerate.state import AcceleratorState

from optimum_gaudi_ext.modeling import compiling


class Compiled:
    """A base class for a trainer, before TRL's."""

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.__compile = functools.lru_cache(maxsize=2)(_compile)

    def _for_scoring(self: Any, model: Any) -> Any:
        """TRL runs the bare model as an adapter's reference, and for GRPO's old probabilities."""
        if model is not self.model or not compiling.is_on(self.gaudi_plan):
            return model
        return self.__compile(model, model.training)


def _compile(model: Any, training: bool) -> Any:
    """Regional compilation makes a copy, which keeps the `training` of that moment."""
    return compiling.for_evaluation(model, AcceleratorState().dynamo_plugin)
