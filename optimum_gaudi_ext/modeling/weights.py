"""The dtype in which weights are held."""

import logging

import torch

from optimum_gaudi_ext.planning.plan import Plan

_HALF = (torch.bfloat16, torch.float16)


def cast_weights(model: torch.nn.Module, plan: Plan) -> None:
    """bf16 has 8 bits of precision, so a weight in it loses each update below about 0.3% of it."""
    narrow = [w for w in model.parameters() if w.requires_grad and w.dtype in _HALF]
    if plan.trained_weights == "bf16":
        _hold_all_in_bf16(model)
    elif plan.trained_weights == "fp32":
        for weight in narrow:
            _cast(weight, torch.float32)


def warn_of_narrow_weights(model: torch.nn.Module, plan: Plan) -> None:
    """No GaudiWarning: nothing that was asked for is missing."""
    narrow = (w.dtype for w in model.parameters() if w.requires_grad and w.dtype in _HALF)
    if plan.device == "hpu" and plan.mixed_precision == "no" and (dtype := next(narrow, None)):
        logging.getLogger(__name__).warning(
            f"The model trains with weights in {dtype}, which loses small updates. Transformers 5 "
            "loads a checkpoint in the dtype that it was saved in. Pass --bf16 to train it with "
            "fp32 weights, or --pure_bf16 if this is meant."
        )


def _hold_all_in_bf16(model: torch.nn.Module) -> None:
    """All but those that the model says must stay in fp32."""
    kept = {
        name
        for module in model.modules()
        for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    }
    for name, weight in model.named_parameters():
        if weight.dtype in (torch.float32, torch.float16) and not any(k in name for k in kept):
            _cast(weight, torch.bfloat16)


def _cast(weight: torch.nn.Parameter, dtype: torch.dtype) -> None:
    """The same object, so that ties and the user's own optimizer still hold."""
    weight.grad = None
    weight.data = weight.data.to(dtype)
