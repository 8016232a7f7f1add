"""Puts the LoRA adapter that the flags describe on a model, and merges it."""

from contextlib import nullcontext
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from optimum_gaudi_ext.cli.job import Lora
from optimum_gaudi_ext.cli.train_checks import as_flag_errors
from optimum_gaudi_ext.planning.messages import GaudiError


def with_lora(model: Any, lora: Lora | None) -> Any:
    """A skeleton stays one."""
    if lora is None:
        return model
    from peft import LoraConfig, get_peft_model

    experts = _experts(model)
    _check_targets(model, lora.targets, experts)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        target_modules=list(lora.targets) or "all-linear",
        target_parameters=sorted({experts[name] for name in lora.targets if name in experts})
        or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    is_skeleton = all(weight.is_meta for weight in model.parameters())
    with as_flag_errors("LoRA's flags: "), torch.device("meta") if is_skeleton else nullcontext():
        return get_peft_model(model, config)


def merged(adapted: Any) -> Any:
    """The base model, with the adapter added to its weights one layer at a time."""
    from peft.tuners.lora import LoraLayer

    generator = torch.Generator().manual_seed(0)
    for layer in (module for module in adapted.modules() if isinstance(module, LoraLayer)):
        weights = layer.get_base_layer().parameters()
        narrow = {weight: weight.data for weight in weights if weight.dtype == torch.bfloat16}
        for weight in narrow:
            weight.data = weight.data.float()
        layer.merge()
        for weight, stored in narrow.items():  # In place, or the mapped file is a second copy.
            weight.data = stored.copy_(_stochastically_rounded(weight.data, generator))
    return adapted.unload()


def _stochastically_rounded(exact: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The nearest bf16 is the old weight for any small update. This keeps updates on average."""
    bits = torch.randint(2**16, exact.shape, generator=generator, dtype=torch.int32)
    return bits.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


def linear_layers(model: Any) -> dict[str, Any]:
    kinds = (torch.nn.Linear, Conv1D)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def _experts(model: Any) -> dict[str, str]:
    """A mixture holds each of its experts' layers as one weight. Gate and up may be one too."""
    weights = (name for name, weight in model.named_parameters() if weight.dim() == 3)
    names = {last: last for name in weights if (last := name.rpartition(".")[2]).endswith("_proj")}
    parts = ("gate_proj", "up_proj") if "gate_up_proj" in names else ()
    return names | dict.fromkeys(parts, "gate_up_proj")


def _check_targets(model: Any, targets: tuple[str, ...], experts: dict[str, str]) -> None:
    """PEFT skips a name that matches nothing, and would merge into both of two tied layers."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = linear_layers(model)
    layers |= {name: layer for name, layer in model.named_modules() if layer is embedding}
    if head is not None and head.weight is embedding.weight:
        layers = {name: layer for name, layer in layers.items() if layer not in (embedding, head)}
    layers |= experts
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = " ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise GaudiError(
                f"--lora_targets: {type(model).__name__} has no layer {target!r} that LoRA can "
                f"adapt. Choose from: {known}."
            )
