"""Which layers LoRA adapts, and by which names an adapter's config lists them."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from optimum_gaudi_ext.modeling.usage import (
    linear_layers,
    name_of,
    routers,
    sharing_weights,
    skeleton_of,
    usage_of,
)
from optimum_gaudi_ext.planning.messages import GaudiError


def default_targets(model: Any, rank: int, alpha: float) -> dict[str, Any]:
    """PEFT's `all-linear`, less routers and what would get no gradient."""
    head = model.get_output_embeddings()
    of_routers = tuple(f"{name}." for name in routers(model))
    layers = [
        name
        for name, layer in _adaptable(model).items()
        if layer is not head and not f"{name}.".startswith(of_routers)
        # One output makes a gate, such as that of a shared expert.
        if getattr(layer, "out_features", None) != 1
    ]
    refused = _beyond_peft(model, layers)
    layers = [name for name in layers if name not in refused]
    targets = {"target_modules": listed(map(_last, layers), layers, model)}
    if not (experts := _experts(model)):
        return targets
    # PEFT takes in the experts of some mixtures, and gives a fused pair twice the rank.
    settings = {"r": rank, "lora_alpha": alpha, "exclude_modules": sorted(refused) or None}
    usual = _tried(model, target_modules="all-linear", **settings).peft_config["default"]
    parameters = sorted({*(usual.target_parameters or ())} & {*experts.values()})
    patterns = {"rank_pattern": usual.rank_pattern, "alpha_pattern": usual.alpha_pattern}
    return targets | patterns | {"target_parameters": parameters or None}


def named_targets(model: Any, targets: tuple[str, ...]) -> dict[str, Any]:
    """PEFT would skip a name that matches nothing."""
    embedding, experts = model.get_input_embeddings(), _experts(model)
    layers = list(_adaptable(model))
    layers += [] if embedding in sharing_weights(model) else [name_of(embedding, model)]
    for target in targets:
        if not matching(target, [*layers, *experts]):
            known = " ".join(dict.fromkeys(map(_last, [*layers, *experts])))
            raise GaudiError(
                f"--lora_targets: {type(model).__name__} has no layer {target!r} that LoRA can "
                f"adapt on text. Choose from: {known}."
            )
    parameters = sorted({experts[name] for name in targets if name in experts})
    return {
        "target_modules": listed(targets, layers, model),
        "target_parameters": parameters or None,
    }


def listed(targets: Iterable[str], allowed: Collection[str], model: Any) -> list[str]:
    """A target that would match other modules too, as in a tower, gives way to whole names."""
    others = {name for name, _ in model.named_modules()} - {*allowed}
    found = []
    for target in dict.fromkeys(targets):
        found += matching(target, allowed) if matching(target, others) else [target]
    return found


def matching(target: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _adaptable(model: Any) -> dict[str, Any]:
    """Two layers that share a weight would each get their own update, which no merge can hold."""
    run, shared = usage_of(model).layers, sharing_weights(model)
    layers = linear_layers(model).items()
    return {name: layer for name, layer in layers if name in run and layer not in shared}


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _experts(model: Any) -> dict[str, str]:
    """A mixture holds each of its experts' layers as one weight. Gate and up may be one too."""
    weights = (name for name, weight in model.named_parameters() if weight.dim() == 3)
    names = {last: last for name in weights if (last := _last(name)).endswith("_proj")}
    parts = ("gate_proj", "up_proj") if "gate_up_proj" in names else ()
    return names | dict.fromkeys(parts, "gate_up_proj")


def _tried(model: Any, **settings: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    skeleton = skeleton_of(model)
    skeleton.name_or_path = ""  # Or PEFT would look it up.
    with torch.device("meta"):
        return get_peft_model(skeleton, LoraConfig(**settings))


def _beyond_peft(model: Any, layers: list[str]) -> set[str]:
    """Those that PEFT refuses, such as a Mamba layer's last, or that it can't load once saved."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    def failing(names: list[str]) -> list[str]:
        try:
            adapted = _tried(model, target_modules=names)
        except ValueError:
            return names if len(names) == 1 else [n for one in names for n in failing([one])]
        saved = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        loaded: Any = set_peft_model_state_dict(adapted, saved)
        missing = loaded.missing_keys
        return [name for name in names if any(f".{name}.lora_" in key for key in missing)]

    def kind(name: str) -> str:
        return re.sub(r"\.\d+\.", ".", name)

    kinds = {*map(kind, failing([*{kind(name): name for name in layers}.values()]))}
    return {name for name in layers if kind(name) in kinds}
