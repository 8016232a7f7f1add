"""Loads a model whose program asks for a GPU's attention, kernels or device map."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from optimum_gaudi_ext.patching import early_load, flags, gpu_settings
from optimum_gaudi_ext.patching.stock_classes import is_wanted
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import sdk


def patch_loading(module: Any) -> None:
    model_class = module.PreTrainedModel
    load = vars(model_class)["from_pretrained"].__func__

    @functools.wraps(load)
    def from_pretrained(cls: type, *positional: Any, **keywords: Any) -> Any:
        if not _may_be_for_a_gaudi():
            return load(cls, *positional, **keywords)
        places = keywords.get("device_map")
        is_placed = _names_a_card(places) and early_load.has_a_card()
        is_asked = keywords.get("use_kernels") or keywords.get("quantization_config")
        if not (is_placed or (is_asked and early_load.has_a_card())):
            return load(cls, *positional, **keywords)

        if quantization := keywords.get("quantization_config"):
            _require_nf4(quantization)
        if keywords.get("use_kernels"):
            gpu_settings.note_at_any_time("use_kernels", "the SDK's kernels")
        if is_placed:
            _note_device_map(places)
            keywords["device_map"] = None
        loaded = load(cls, *positional, **keywords | {"use_kernels": False})
        if is_placed and not module.is_deepspeed_zero3_enabled():
            _move(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    model_class.from_pretrained = classmethod(from_pretrained)


def patch_attention(module: Any) -> None:
    """Not in `from_pretrained`: the name may also come with the config."""
    choose = module.PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(choose)
    def choose_attention(self: Any, attn_implementation: Any, *rest: Any, **named: Any) -> Any:
        name = attn_implementation
        if gpu_settings.is_for_a_gpu(name) and _may_be_for_a_gaudi() and early_load.has_a_card():
            from optimum_gaudi_ext.modeling.packing import LOST_FLASH_ATTENTION

            if "flex" not in name:
                vars(self)[LOST_FLASH_ATTENTION] = True
            gpu_settings.note_at_any_time(f"attn_implementation={name}", gpu_settings.ATTENTION)
            name = None
        return choose(self, name, *rest, **named)

    module.PreTrainedModel._check_and_adjust_attn_implementation = choose_attention


def replace_attention_in(*values: Any) -> None:
    """A program may also put FlashAttention into the config of a model that it has loaded."""
    from optimum_gaudi_ext.modeling.introspection import stock_models
    from optimum_gaudi_ext.modeling.twins import models_in

    for model in (inner for holder in models_in(values) for inner in stock_models(holder)):
        if gpu_settings.is_for_a_gpu(name := model.config._attn_implementation):
            model.config._attn_implementation = model._check_and_adjust_attn_implementation(name)


def patch_trl_loading(module: Any) -> None:
    """It would add a device map that the user did not ask for. Its trainers move their models."""
    if create := getattr(module, "create_model_from_path", None):

        @functools.wraps(create)
        def create_model_from_path(*positional: Any, **keywords: Any) -> Any:
            is_ours = _may_be_for_a_gaudi() and early_load.has_a_card()
            if is_ours and _names_a_card(places := keywords.setdefault("device_map", None)):
                _note_device_map(places)
                keywords["device_map"] = None
            return create(*positional, **keywords)

        module.create_model_from_path = create_model_from_path


def _may_be_for_a_gaudi() -> bool:
    if not (is_wanted() and sdk.is_installed()) or flags.given().get("use_habana") is False:
        return False
    state = sys.modules.get("accelerate.state")
    chosen = state and state.PartialState._shared_state.get("device")
    return not chosen or chosen.type == "hpu"


def _require_nf4(config: Any) -> None:
    from transformers.quantizers.auto import AutoQuantizationConfig

    from optimum_gaudi_ext.modeling.quantized import check_quantization_config

    config = AutoQuantizationConfig.from_dict(config) if isinstance(config, dict) else config
    if not (check_quantization_config(config) or getattr(config, "dequantize", False)):
        raise GaudiError(
            f"quantization_config is a {type(config).__name__}, and the Gaudi SDK has only "
            "bitsandbytes' NF4. Use that, or load the model in bf16."
        )


def _names_a_card(device_map: Any) -> bool:
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    return any(str(place) not in ("None", "cpu", "meta", "disk") for place in places)


def _note_device_map(places: Any) -> None:
    if "hpu" not in str(places):
        gpu_settings.note_at_any_time(f"device_map={places}", "this process's card")


def _move(model: Any) -> None:
    from optimum_gaudi_ext.modeling.weights import TiedWeights

    if model.device.type != "hpu":  # A quantizer has chosen the card by itself.
        ties = TiedWeights(model)
        model.to("hpu")
        ties.restore()
