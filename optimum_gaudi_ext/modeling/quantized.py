"""Which of bitsandbytes' quantized models the SDK can train."""

from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import stock_models
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan


def check_quantization(model: torch.nn.Module, plan: Plan) -> None:
    for inner in stock_models(model):
        config = getattr(getattr(inner, "hf_quantizer", None), "quantization_config", None)
        if check_quantization_config(config) and plan.mode == "lazy":
            raise GaudiError(
                "Intel supports NF4 weights in eager and compile mode, not in lazy mode. Pass "
                "--use_lazy_mode False, or --torch_compile."
            )


def check_quantization_config(config: Any) -> bool:
    """Returns whether it is bitsandbytes'."""
    if getattr(config, "quant_method", None) != "bitsandbytes":
        return False
    if (method := config.quantization_method()) != "nf4":
        setting = "load_in_8bit" if config.load_in_8bit else "bnb_4bit_quant_type"
        raise GaudiError(
            f"This model is quantized as {method} ({setting}), and the Gaudi SDK has only NF4. "
            'Load it with load_in_4bit=True and bnb_4bit_quant_type="nf4".'
        )
    return True
