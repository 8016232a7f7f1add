"""`doctor --kernels`: the check that a trainer makes of each kernel, on models that use all."""

from typing import Any

import torch
import transformers

from optimum_gaudi_ext.modeling.prepare import prepare_model
from optimum_gaudi_ext.modeling.registry import REPLACEMENTS
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime.autocast_ops import correct_default_lists


def check_kernels(plan: Plan) -> list[tuple[str, bool, str]]:
    """Each kernel's name, whether it may train, and its error or its fault."""
    if plan.device != "hpu":
        raise GaudiError("These flags would train on the CPU, which has no kernels to check.")
    correct_default_lists()
    sizes: dict[str, Any] = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 32}
    heads: dict[str, Any] = {"hidden_size": 1024, "num_attention_heads": 8}
    mixture = transformers.MixtralConfig(**sizes, **heads, num_key_value_heads=2)
    speech = transformers.Wav2Vec2Config(**sizes)
    models = [
        transformers.AutoModelForCausalLM.from_config(mixture),
        transformers.AutoModelForCTC.from_config(speech),
    ]
    decisions = prepare_model(torch.nn.ModuleList(models), plan)[0].replacements
    kernels = {
        replacement.name for replacement in REPLACEMENTS if replacement.name.startswith("fused_")
    }
    return [one for one in decisions if one[0] in kernels]
