"""Adds a LoRA adapter to the weights that it adapts."""

from typing import Any

import torch


def merge_in_place(model: Any) -> None:
    """Takes the Transformers model, and works through it one layer at a time."""
    from peft.tuners.lora import LoraLayer

    generator = torch.Generator().manual_seed(0)
    _untie_adapted(model)
    for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
        weights = layer.get_base_layer().parameters()
        narrow = {weight: weight.data for weight in weights if weight.dtype == torch.bfloat16}
        for weight in narrow:
            weight.data = weight.data.float()
        layer.merge()
        for weight, stored in narrow.items():  # In place, or the mapped file is a second copy.
            weight.data = stored.copy_(_stochastically_rounded(weight.data, generator))
    _unwrap(model)


def _untie_adapted(model: Any) -> None:
    """Another program's adapter may be on a tied embedding or head, and changes only that one."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding, head = (end.get_base_layer() if hasattr(end, "base_layer") else end for end in ends)
    if (embedding, head) != ends and head is not None and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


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
