"""How many weights a model has, of each kind that the engines tell apart."""

from dataclasses import dataclass
from typing import Any

from optimum_gaudi_ext.modeling.usage import linear_layers

NF4_BYTES = 0.5 + 4 / 64  # Each block of 64 weights has one fp32 scale.


@dataclass(frozen=True)
class Weights:
    """`size` is in bytes, and the others count numbers."""

    size: int
    total: int
    trained: int
    linear: int  # Frozen, and in the layers that bitsandbytes quantizes.
    largest_linear: int
    layer: int  # Of the largest decoder layer.
    ends: int  # Of the embedding or the head, whichever is larger.
    layers: int
    hidden_size: int

    @classmethod
    def of(cls, model: Any) -> "Weights":
        def count(module: Any) -> int:
            return sum(weight.numel() for weight in module.parameters())

        head, layers = model.get_output_embeddings(), decoder_layers(model)
        of_head = set(head.modules()) if head else set()
        linear = [
            layer.weight.numel()
            for layer in linear_layers(model).values()
            if not (layer in of_head or layer.weight.requires_grad)
        ]
        return cls(
            size=sum(x.numel() * x.element_size() for x in (*model.parameters(), *model.buffers())),
            total=count(model),
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            linear=sum(linear),
            largest_linear=max(linear, default=0),
            layer=max(map(count, layers or [model])),
            ends=max(count(part) for part in (model.get_input_embeddings(), head) if part),
            layers=len(layers) or 1,
            hidden_size=model.get_input_embeddings().weight.shape[-1],
        )


def decoder_layers(model: Any) -> list[Any]:
    modules = list(model.modules())
    names = {name for part in modules for name in getattr(part, "_no_split_modules", ()) or ()}
    return [part for part in modules if type(part).__name__ in names]
