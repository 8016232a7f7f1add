"""`generate()` with fixed buffers, so that each token runs the same graphs and none is waited for.

Transformers prepares the call as usual, and hands the decoding loop to ours.
"""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import cache_utils
from transformers.generation.logits_process import RepetitionPenaltyLogitsProcessor
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.modeling.introspection import stock_model
from optimum_gaudi_ext.modeling.replacement import Replacement
from optimum_gaudi_ext.modeling.versions import TRANSFORMERS_RELEASE
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime import card, graphs, sdk

_TOKENS_PER_CHECK = 8
_SHORTEST_PROMPT = 32
# Arguments and settings that need the host at each token, or results that we don't keep.
_OWN_LOOP = ("assistant_model", "stopping_criteria", "streamer", "synced_gpus", "custom_generate")
_OWN_SETTINGS = ("max_time", "stop_strings", "return_dict_in_generate", "guidance_scale")
_STEP_HOOKS = (
    "prepare_inputs_for_generation",
    "_prepare_position_ids_for_generation",
    "_update_model_kwargs_for_generation",
)
_DECODER_INPUTS = {
    "input_ids",
    "attention_mask",
    "labels",
    "logits_processor",
    "prefix_allowed_tokens_fn",
}
_for_tokens: WeakValueDictionary[int, Any] = WeakValueDictionary()


def note_only_tokens_are_read(generation_config: Any) -> None:
    """Our loop can then serve a call with it that asks for a dict of results."""
    _for_tokens[id(generation_config)] = generation_config


def static_cache_settings(model: Any) -> dict[str, Any]:
    """For the stock loop, in which a cache that grows would be a new shape at each token."""
    inner = stock_model(model)
    if inner is None or not inner._can_compile_fullgraph:
        return {}
    settings = inner.generation_config
    chosen = settings.cache_implementation is not None or settings.use_cache is False
    own_cache = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    return {} if chosen or own_cache else {"cache_implementation": "static"}


@functools.wraps(GenerationMixin.generate, assigned=("__doc__",), updated=())
def generate(self: Any, *positional: Any, hpu_graphs: bool = False, **keywords: Any) -> Any:
    stock = functools.partial(type(self).generate, self, *positional, **keywords)
    if self.device.type != "hpu":
        return stock()
    if hpu_graphs and sdk.loaded_mode() != "lazy":
        raise GaudiError("hpu_graphs=True needs lazy mode. Pass --use_lazy_mode, or drop it.")
    if plain := _for_tokens_alone(self, positional, keywords):
        tokens = generate(self, *positional, hpu_graphs=hpu_graphs, **plain)
        return GenerateDecoderOnlyOutput(tokens)
    if why := _why_not(self, positional, keywords):
        notice = f"generate() runs the stock loop, which waits for the card at each token: {why}."
        report([notice])
        return stock()
    return stock(custom_generate=functools.partial(_decode, hpu_graphs=hpu_graphs))


def _for_tokens_alone(
    model: Any, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any] | None:
    config = keywords.get("generation_config")
    if id(config) not in _for_tokens or not keywords.get("return_dict_in_generate"):
        return None
    wants_more = any(v for k, v in (vars(config) | keywords).items() if k.startswith("output_"))
    if wants_more or (model.training and model.is_gradient_checkpointing):
        return None
    # GKD turns the cache off for checkpointing, although it also turns that off to generate.
    plain = {"use_cache": True, **keywords, "return_dict_in_generate": False}
    return None if _why_not(model, positional, plain) else plain


def _why_not(model: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    plain = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
    if not model._can_compile_fullgraph or any(type(one) not in plain for one in _layers(model)):
        return "this model has no static cache of attention alone"
    for name in _STEP_HOOKS:  # PEFT puts a learnt prompt in by one of these.
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            return f"this model or its adapter has its own {name}"
    given = {name: value for name, value in keywords.items() if value is not None}
    given.pop("inputs", None)
    if given.get("synced_gpus") is False:
        del given["synced_gpus"]
    elif is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model):
        return "the weights are sharded"
    config = given.pop("generation_config", positional[1] if len(positional) > 1 else None)
    config, inputs = model._prepare_generation_config(config, **given)
    names = [name for name in _OWN_LOOP if name in given]
    names += [name for name in _OWN_SETTINGS if getattr(config, name, None)]
    names += ["use_cache=False"] * (not config.use_cache)
    names += ["positional arguments"] * (len(positional) > 2)
    if model.config.is_encoder_decoder:
        names += inputs.keys() & {"decoder_attention_mask", "past_key_values", "cache"}
    else:
        names += inputs.keys() - _DECODER_INPUTS
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        names.append(mode)
    if config.cache_implementation not in (None, "static", "dynamic", "hybrid"):
        names.append(f"the {config.cache_implementation} cache")
    return f"ours does not take {', '.join(dict.fromkeys(names))}" if names else None


def _decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    generation_config: Any,
    hpu_graphs: bool,
    **given: Any,
) -> torch.Tensor:
    (rows, done), total = input_ids.shape, generation_config.max_length
    cut = card.mark_step if sdk.loaded_mode() == "lazy" else lambda: None
    decoder = _Decoder(model, input_ids, total - done, given)
    tokens, place = decoder.tokens, torch.tensor([decoder.width]).to(model.device)
    added = decoder.width - done  # Our own padding, which no processor may see.
    ends, padding = generation_config._eos_token_tensor, generation_config._pad_token_tensor
    if ends is not None:
        ends, padding = ends.to(model.device), padding.to(model.device)
    running = torch.ones(rows, 1, dtype=torch.bool).to(model.device)
    length = torch.tensor(done).to(model.device)  # That at which the stock loop would stop.
    step: Callable[..., Any] = graphs.replayed(decoder) if hpu_graphs else decoder

    processors = [_reading(tokens, added, processor) for processor in logits_processor]

    scores = decoder.prefill()
    for count in range(1, total - done + 1):
        cut()
        for process in processors:
            scores = process(added + done + count - 1, scores)
        if generation_config.do_sample:
            chosen = torch.multinomial(scores.softmax(-1), 1)
        else:
            chosen = scores.argmax(-1, keepdim=True)
        length = length + running.any()
        if ends is not None:
            chosen = torch.where(running, chosen, padding)
            running = running & (chosen != ends).all(-1, keepdim=True)
        tokens.index_copy_(1, place, chosen)
        place = place + 1
        cut()
        checks = ends is not None and not count % _TOKENS_PER_CHECK
        if count == total - done or (checks and int(length) < done + count):
            break
        scores = step(chosen)
    return tokens[:, added : added + (total if ends is None else int(length))].to(input_ids.device)


def _reading(tokens: torch.Tensor, first: int, processor: Any) -> Callable[[int, Any], Any]:
    """The processor, as a function of where the tokens so far end and of the scores."""
    ignored = getattr(processor, "prompt_ignore_length", None)
    if type(processor) is not RepetitionPenaltyLogitsProcessor or isinstance(ignored, int):
        return lambda end, scores: processor(tokens[:, first:end], scores)
    # The rest of the buffer repeats the prompt's last token, so this one can take it whole.
    processor = copy.copy(processor)
    processor.prompt_ignore_length = None if ignored is None else ignored + first
    return lambda _, scores: processor(tokens, scores)


class _Decoder(torch.nn.Module):
    """The model with its buffers. A call takes a token for each row, and gives the next scores."""

    def __init__(self, model: Any, prompt: torch.Tensor, new: int, given: dict[str, Any]) -> None:
        super().__init__()
        self.model, device, has_encoder = model, model.device, model.config.is_encoder_decoder
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        # Padding on the left changes nothing for a model that is told its positions.
        self.width = _bucket(prompt.shape[1]) if positions is not None else prompt.shape[1]
        before, prompt = self.width - prompt.shape[1], prompt.cpu()  # Here each length is free.
        filler = prompt[:, -1:]
        self.tokens = torch.cat([filler.expand(-1, before), prompt, filler.expand(-1, new)], 1)
        self.tokens = self.tokens.to(device)

        name = next((name for name in ("cache", "past_key_values") if name in given), "cache")
        cache = _cache(model, self.width + new)
        self._inputs = {"use_cache": True, "return_dict": True, name: cache}
        if has_encoder:
            encoded = given["encoder_outputs"]
            across = _cache(model, encoded[0].shape[1])
            self._inputs[name] = cache_utils.EncoderDecoderCache(cache, across)
            self._inputs["encoder_outputs"] = encoded
            # With none, BART reads the position to make one.
            self._inputs["decoder_attention_mask"] = torch.ones_like(self.tokens)
        else:
            mask = torch.ones_like(prompt) if mask is None else mask.cpu()
            # The causal mask hides the places that are not written yet.
            mask = torch.nn.functional.pad(
                torch.nn.functional.pad(mask, (before, 0)), (0, new), value=1
            )
        if mask is not None:
            self._inputs["attention_mask"] = mask.to(device)
        if "logits_to_keep" in given:
            self._inputs["logits_to_keep"] = 1
        self._ids = "decoder_input_ids" if has_encoder else "input_ids"
        self._positions = None
        if positions is not None:
            positions = positions.cpu().expand(len(prompt), -1)
            self._inputs["position_ids"] = torch.nn.functional.pad(positions, (before, 0)).to(
                device
            )
            self._positions = positions[:, -1:].contiguous().to(device)

    def prefill(self) -> torch.Tensor:
        scores = self._scores(self.tokens[:, : self.width])
        if self._positions is not None:
            self._inputs["position_ids"] = self._positions
        return scores

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._positions is not None:
            self._positions.add_(1)  # In place, so that a replayed graph advances too.
        return self._scores(tokens)

    def _scores(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(**self._inputs, **{self._ids: tokens}).logits
        return logits[:, -1].to(torch.float32, copy=True)


def _bucket(length: int) -> int:
    """32, 48, 64, 96, 128 and so on."""
    step = 2 ** (max(length - 1, _SHORTEST_PROMPT).bit_length() - 2)
    return max(-(-length // step) * step, _SHORTEST_PROMPT)


def _layers(model: Any) -> list[Any]:
    config = model.config.get_text_config(decoder=True)
    return list(cache_utils.StaticCache(config=config, max_cache_len=1).layers)


def _cache(model: Any, length: int) -> Any:
    """Sliding layers get the full length too: theirs count on the host. The mask has the window."""
    layers: Any = [cache_utils.StaticLayer(max_cache_len=length) for _ in _layers(model)]
    return cache_utils.Cache(layers=layers)


def _matches(model: Any) -> bool:
    if TRANSFORMERS_RELEASE < (5,) or not isinstance(model, PreTrainedModel):
        return False
    # Early releases of Transformers 5 keep no position on the device.
    position = getattr(cache_utils.StaticLayer(max_cache_len=1), "cumulative_length", None)
    is_stock = getattr(type(model), "generate", None) is GenerationMixin.generate
    return is_stock and torch.is_tensor(position)


def has_static_generation(model: Any) -> bool:
    bound = None if model is None else vars(model).get("generate")
    return getattr(bound, "__func__", None) is generate


def _undo(model: Any) -> None:
    if has_static_generation(model):
        del model.generate


STATIC_GENERATION = Replacement(
    "static_generation",
    _matches,
    lambda model: setattr(model, "generate", MethodType(generate, model)),
    _undo,
    is_kernel=False,
)
