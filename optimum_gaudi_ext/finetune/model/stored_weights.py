"""The tensors in a base model's files, so that a trained model is saved under the same names."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict

from optimum_gaudi_ext.modeling.usage import name_of

_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


class StoredWeights:
    """Of the files in `folder`, from which `model` has just been loaded."""

    def __init__(self, folder: Path, model: Any, is_quantized: bool) -> None:
        stored = _read(folder, getattr(model.config, "transformers_weights", None))
        places = places_in(model, stored)
        self._ties, self._dtype = _ties(model), main_dtype(stored)
        self._names = {name: own for name, (own, converted) in places.items() if not converted}
        # What is saved is not quantized, so packed weights and their scales would be false.
        packed = {
            _owner(name) for name, one in stored.items() if is_quantized and not _is_plain(one)
        }
        self._unloaded = {  # Such as a vision tower, or a draft head.
            name: stored[name]
            for name in sorted(stored.keys() - places.keys())
            if _owner(name) not in packed
        }

    def with_values_of(
        self, model: Any, state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """What to write for `state`, which has the model's own names. A skeleton's gives sizes."""
        state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
        tensors, written = {}, set()
        for name, own in self._names.items():
            first = self._ties.get(own, own)
            tensor = state[own if own in state else first]
            tensors[name] = tensor.clone() if first in written else tensor
            written.add(first)
        rest = {n: t for n, t in state.items() if n not in written and n not in self._ties}
        tensors |= conversions.revert_weight_conversion(model, rest)
        dtype, on_meta = main_dtype(state), any(tensor.is_meta for tensor in state.values())
        for name, tensor in self._unloaded.items():
            kind = dtype if tensor.dtype == self._dtype else tensor.dtype
            tensors[name] = tensor.to("meta" if on_meta else "cpu", kind, copy=True)
        return tensors


def places_in(model: Any, names: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """The model's own name for each tensor that it loads, and whether it is fused or split."""
    own, mapping = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [rule for rule in mapping if isinstance(rule, conversions.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, conversions.WeightConverter)]
    places = {}
    for name in sorted(names, key=conversions.dot_natural_key):
        place, is_converted = conversions.rename_source_key(
            name, renamings, converters, model.base_model_prefix, own
        )
        if place in own:
            places[name] = place, bool(is_converted)
        elif name in own:
            places[name] = name, False
    return places


def loads_from(part: Any, whole: Any) -> bool:
    """Whether a language model's class finds its weights in the files of the class around it."""
    stored = conversions.revert_weight_conversion(whole, whole.state_dict())
    found = {own for own, _ in places_in(part, stored).values()}
    return f"{name_of(part.get_input_embeddings(), part)}.weight" in found


def main_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    """Some models keep a few small weights wider than the rest."""
    return max(filter(_is_plain, tensors.values()), key=torch.numel).dtype


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _ties(model: Any) -> dict[str, str]:
    """For each further name of a weight, its first."""
    first = {weight: name for name, weight in model.named_parameters()}
    names = model.named_parameters(remove_duplicate=False)
    return {name: first[weight] for name, weight in names if name != first[weight]}


def _read(folder: Path, named: str | None) -> dict[str, torch.Tensor]:
    """The files are mapped, and not read."""
    file = next(folder / name for name in (named, *_FILES) if name and (folder / name).is_file())
    files = [file]
    if file.suffix == ".json":
        files = [folder / name for name in {*json.loads(file.read_bytes())["weight_map"].values()}]
    return {name: tensor for one in files for name, tensor in load_state_dict(str(one)).items()}


def weights_digest(model: Any) -> str:
    """Of the values alone, since the names and their order change with Transformers."""
    digests = []
    for weight in model.parameters():
        with _whole(weight):
            if not weight.is_meta:
                content = weight.detach().cpu().flatten().view(torch.uint8)
                digests.append(xxhash.xxh3_128_digest(content.numpy().data))
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def _whole(weight: Any) -> Any:
    if not hasattr(weight, "ds_id"):
        return contextlib.nullcontext()
    import deepspeed  # ZeRO-3 has left a part of the weight on each rank.

    return deepspeed.zero.GatheredParameters(weight)
