"""Adds a LoRA adapter to the weights that it adapts."""

from typing import Any

import torch

from optimum_gaudi_ext.modeling.usage import sharing_weights


def merge_in_place(model: Any) -> None:
    """Takes the Transformers model, and works through it one layer at a time."""
    from peft.tuners.lora import LoraLayer

    generator = torch.Generator().manual_seed(0)
    shared = sharing_weights(model)
    for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
        base: Any = layer.get_base_layer()
        if base in shared:  # As in another program's adapter, which changes only this one.
            base.weight = torch.nn.Parameter(base.weight.detach().clone())
        weights = base.parameters()
        narrow = {weight: weight.data for weight in weights if weight.dtype == torch.bfloat16}
        for weight in narrow:
            weight.data = weight.data.float()
        layer.merge()
        for weight, stored in narrow.items():  # In place, or the mapped file is a second copy.
            weight.data = stored.copy_(_stochastically_rounded(weight.data, generator))
    _unwrap(model)


def _unwrap(module: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, child in list(module.named_children()):
        if hasattr(child, "unload_and_optionally_merge_module"):  # Such as `modules_to_save`.
            is_merged = isinstance(child, BaseTunerLayer)
            child = child.unload_and_optionally_merge_module(not is_merged, False, None)
        if isinstance(child, BaseTunerLayer):
            child = child.get_base_layer()
        setattr(module, name, child)
        _unwrap(child)


def _stochastically_rounded(exact: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The nearest bf16 is the old weight for any small update. This keeps updates on average."""
    bits = torch.randint(2**16, exact.shape, generator=generator, dtype=torch.int32)
    return bits.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
