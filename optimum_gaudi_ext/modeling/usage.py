"""Which parts of a language model a batch of text runs, measured without its weights."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import set_zero3_state
from transformers.pytorch_utils import Conv1D

from optimum_gaudi_ext.modeling.introspection import stock_models

_FEW_TOKENS, _MANY_TOKENS = 8, 256
_MOST_NUMBERS = 2**20  # In a result that is given values.


@dataclass(frozen=True)
class Usage:
    """By name."""

    weights: frozenset[str]  # That an operator took.
    layers: frozenset[str]  # Linear ones that were called as such, and that a loss can train.
    # As in Reformer, whose layers get a gradient only if their input needs one.
    has_own_backward: bool = False


_measured: dict[tuple[type, str], Usage] = {}


class _WithoutWeights(TorchDispatchMode):
    """Small results of meta tensors are real zeros, so that code which reads values still runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.taken: set[int] = set()
        self.scores: list[torch.Tensor] = []  # By which experts or keys were chosen.

    def __torch_dispatch__(self, operator: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        named = dict(named or {})
        tensors = [x for x in _pytree.tree_leaves((given, named)) if isinstance(x, torch.Tensor)]
        self.taken.update(id(x) for x in tensors if isinstance(x, torch.nn.Parameter))
        if operator is torch.ops.aten.topk.default:
            self.scores.append(given[0])
        on_meta = any(tensor.is_meta or tensor.numel() > _MOST_NUMBERS for tensor in tensors)
        if torch.Tag.pointwise in operator.tags and not on_meta:
            on_meta = torch.broadcast_shapes(*(x.shape for x in tensors)).numel() > _MOST_NUMBERS
        if "device" in named:
            named["device"] = torch.device("meta" if on_meta else "cpu")
        if not on_meta or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*given, **named)
        if operator._schema.is_mutable:
            return named.get("out", given[0])
        if operator is torch.ops.aten._local_scalar_dense.default:
            return torch.zeros((), dtype=given[0].dtype).item()
        given, named = _pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (given, named))
        return _pytree.tree_map_only(torch.Tensor, _with_values, operator(*given, **named))


def _with_values(result: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(result, device="cpu") if result.numel() <= _MOST_NUMBERS else result


def without_weights(model_class: Any, config: Any) -> Any:
    """ZeRO-3 would shard each part that the model makes with `from_config`."""
    with torch.device("meta"), set_zero3_state():
        return model_class(config)


def skeleton_of(model: Any) -> Any:
    """A new model of the same class and config, with no weights and the plainest code."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = config._experts_implementation = "eager"
    vars(config).update({key: 0.0 for key in vars(config) if key.endswith("layerdrop")})
    return without_weights(type(model), config)


def usage_of(model: Any) -> Usage:
    if (key := (type(model), model.config.to_json_string())) not in _measured:
        try:
            usage, is_unsure = _usage(model, _FEW_TOKENS)
            # Some layers count only in longer rows, as where attention compresses windows.
            _measured[key] = _usage(model, _MANY_TOKENS)[0] if is_unsure else usage
        except Exception:  # It needs real values. To train a part too many is the safe error.
            weights = (name for name, _ in model.named_parameters())
            _measured[key] = Usage(frozenset(weights), frozenset(linear_layers(model)))
    return _measured[key]


def _usage(model: Any, length: int) -> tuple[Usage, bool]:
    skeleton, results = skeleton_of(model).train(), []
    names = {layer: name for name, layer in linear_layers(skeleton).items()}

    def note(layer: Any, given: Any, result: Any) -> None:
        is_product = given and isinstance(result, torch.Tensor)
        if is_product and given[0].shape[-1] * result.shape[-1] == layer.weight.numel():
            results.append((names[layer], result.grad_fn))

    for layer in names:
        layer.register_forward_hook(note)
    tokens = torch.arange(length, device="cpu")[None] % 8 + 3
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: tokens),  # Keeps none.
        _WithoutWeights() as mode,
    ):
        logits = skeleton(input_ids=tokens, use_cache=False).logits
    trained, choosing = _steps_to([logits]), _steps_to(mode.scores)
    layers = {name for name, step in results if step in trained}
    if has_own_backward := len(layers) <= 1:  # Autograd shows only the head.
        layers = {name for name, _ in results}
    usage = Usage(
        frozenset(name for name, weight in skeleton.named_parameters() if id(weight) in mode.taken),
        frozenset(layers),
        has_own_backward,
    )
    return usage, any(step and step not in trained and step not in choosing for _, step in results)


def _steps_to(results: Iterable[torch.Tensor]) -> set[Any]:
    found, left = set(), [result.grad_fn for result in results]
    while left:
        if (step := left.pop()) is not None and step not in found:
            found.add(step)
            left += (before for before, _ in step.next_functions)
    return found


def linear_layers(model: Any) -> dict[str, Any]:
    kinds = (torch.nn.Linear, Conv1D)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def sharing_weights(model: Any) -> set[Any]:
    """The modules whose weight is another's too."""
    owners = defaultdict(set)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            owners[weight].add(module)
    return {module for group in owners.values() if len(group) > 1 for module in group}


def is_tied(model: Any) -> bool:
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    return head is not None and head.weight is getattr(embedding, "weight", None)


def decoder_name(model: Any) -> str:
    """Of the module that holds the embedding and the layers. It ends with a dot, or is empty."""
    owner = name_of(model.get_input_embeddings(), model).rpartition(".")[0]
    return owner and f"{owner}."


def name_of(module: Any, model: Any) -> str:
    return str(next(name for name, part in model.named_modules() if part is module))


def tower_weights(model: Any) -> set[str]:
    """Those of a vision or audio tower, which text never reaches.

    None in the decoder is among them, since other records may run more of it than our tokens do.
    """
    if model.config.get_text_config() is model.config:
        return set()
    used, decoder = usage_of(model).weights, decoder_name(model)
    return {name for name, _ in model.named_parameters() if not name.startswith(decoder)} - used


def routers(model: Any) -> list[str]:
    """The modules that the model declares as the source of its `router_logits`."""
    found = []
    for inner in stock_models(model):
        declared = inner.can_record_outputs.get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            kind = getattr(recorder, "target_class", recorder)
            place = getattr(recorder, "layer_name", None) or ""
            found += [
                name
                for name, module in model.named_modules()
                if isinstance(kind, type) and isinstance(module, kind) and place in name
            ]
    return found
