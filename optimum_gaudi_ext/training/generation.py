"""`--predict_with_generate` on the HPU."""

from contextlib import ExitStack
from typing import Any

from transformers.trainer_utils import PredictionOutput

from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.training.models import stock_model
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class GenerationMixin(GaudiTrainerBase):
    @property
    def _generates(self) -> bool:
        return bool(getattr(self.args, "predict_with_generate", False))

    def evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        return super().evaluate(*positional, **{**self._generation_defaults(), **keywords})

    def predict(self, *positional: Any, **keywords: Any) -> PredictionOutput:
        return super().predict(*positional, **{**self._generation_defaults(), **keywords})

    def prediction_step(self, *positional: Any, **keywords: Any) -> Any:
        inner = stock_model(self.model)
        model = self.model if inner is None else inner
        with ExitStack() as stack:
            if self._generates and self.gaudi_plan.trained_weights == "fp32":
                # generate() calls the encoder itself, whose frozen weights may have 16 bits.
                stack.enter_context(self.accelerator.autocast())
            if model is not None and self._generates and self.gaudi_plan.mode == "lazy":
                # Both sides: the tokens so far grow, and must stay out of the model's graph.
                stack.enter_context(model.register_forward_pre_hook(_cut_graph))
                stack.enter_context(model.register_forward_hook(_cut_graph))
            return super().prediction_step(*positional, **keywords)

    def _generation_defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        if self._speed.ignore_eos:
            defaults["eos_token_id"] = None
        model = stock_model(self.model)
        if model is not None and self._generates and self.gaudi_plan.device == "hpu":
            settings = model.generation_config
            chosen = settings.cache_implementation is not None or settings.use_cache is False
            adapter = getattr(self.model, "active_peft_config", None)
            own_cache = getattr(adapter, "is_prompt_learning", False)
            if model._can_compile_fullgraph and not (chosen or own_cache):
                defaults["cache_implementation"] = "static"
        return defaults


def _cut_graph(*_: Any) -> None:
    card.mark_step()
