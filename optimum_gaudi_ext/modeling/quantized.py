"""Which of bitsandbytes' quantized models the SDK can train."""

import torch

from optimum_gaudi_ext.modeling.introspection import stock_models
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan


def check_quantization(model: torch.nn.Module, plan: Plan) -> None:
    for inner in stock_models(model):
        config = getattr(getattr(inner, "hf_quantizer", None), "quantization_config", None)
        if getattr(config, "quant_method", None) != "bitsandbytes" or config is None:
            continue
        if config.quantization_method() != "nf4":
            raise GaudiError(
                f"This model is quantized as {config.quantization_method()}, and the Gaudi SDK has "
                'only NF4. Load it with load_in_4bit=True and bnb_4bit_quant_type="nf4".'
            )
        if plan.mode == "lazy":
            raise GaudiError(
                "Intel supports NF4 weights in eager and compile mode, not in lazy mode. Pass "
                "--use_lazy_mode False, or --torch_compile."
            )
