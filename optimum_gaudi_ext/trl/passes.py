"""The passes of a model that TRL's losses need for a micro-batch, for the count of FLOPs."""

from typing import Any

from optimum_gaudi_ext.modeling.flops import Pass


def of_the_model_alone(trainer: Any) -> list[Pass]:
    return [Pass(trainer.model)]


def with_a_reference(trainer: Any) -> list[Pass]:
    model, reference = trainer.model, trainer.ref_model
    if trainer.precompute_ref_logps:
        return [Pass(model)]
    if reference is None:  # It is the model, with a copy of its first adapter or with none.
        return [Pass(model), Pass(model, trains=False, uses_adapter="ref" in model.peft_config)]
    reference = reference.module if trainer.is_deepspeed_enabled else reference
    return [Pass(model), Pass(reference, trains=False)]
