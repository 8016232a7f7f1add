"""Questions about a model, whatever wraps it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.modeling_utils import PreTrainedModel

IGNORED_LABEL = -100


def stock_models(model: torch.nn.Module) -> list[Any]:
    """Outermost first. PEFT and users' own modules hold the Transformers model inside."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def outermost_stock_model(model: torch.nn.Module) -> Any:
    if isinstance(model, PreTrainedModel):
        return model
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None)


def stock_model(model: Any) -> Any:
    """The Transformers model that gets the batch as it is: `model` itself, or PEFT's base."""
    # Each step asks several times, and a module is slow to say that it lacks a name.
    if isinstance(model, PreTrainedModel) and _is_unwrapped(model):
        return model
    model = getattr(model, "_orig_mod", model)  # Below `torch.compile`.
    model = getattr(model, "_fsdp_wrapped_module", model)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base if isinstance(base, PreTrainedModel) else None


def _is_unwrapped(model: PreTrainedModel) -> bool:
    """A regionally compiled copy has the class of its original."""
    return "_orig_mod" not in vars(model) and not hasattr(type(model), "get_base_model")


def is_stock_class(model: Any) -> bool:
    """One of Transformers' own classes, and no subclass of it."""
    return getattr(transformers, type(model).__name__, None) is type(model)


def has_stock_forward(model: Any) -> bool:
    """Whether the batch goes straight to a `forward` that Transformers wrote."""
    classes = type(stock_model(model)).__mro__
    owner = next((one for one in classes if "forward" in vars(one)), None)
    # A decoder's heads for classes, tokens and answers share a base that is not exported.
    return owner is not None and owner.__module__.startswith("transformers.")


def is_causal_language_model(model: Any) -> bool:
    name = type(model).__name__
    return name.endswith(("CausalLM", "LMHeadModel")) and not name.startswith(("XLNet", "XLM"))


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def is_recurrent(model: Any) -> bool:
    """Whether a language model has layers that walk along a row, with a state of their own."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return "linear_attention" in kinds or not model._supports_default_dynamic_cache()


def shifts_labels(model: Any) -> bool:
    """Whether it is a Transformers decoder, whose loss is that of each next token."""
    inner = stock_model(model)
    return inner is not None and inner.can_generate() and not is_encoder_decoder(inner)


def next_token_vocabulary(model: Any) -> set[int]:
    """How wide the logits are of a decoder that is, or is the outermost within, `model`."""
    inner = outermost_stock_model(model)
    if not shifts_labels(inner):
        return set()
    config, head = inner.config.get_text_config(), inner.get_output_embeddings()
    sizes = [getattr(config, name, 0) for name in ("vocab_size", "unpadded_vocab_size")]
    return set(filter(None, [*sizes, getattr(head, "out_features", 0)]))


def takes_attention_mask(model: torch.nn.Module) -> bool:
    inner = stock_model(model)
    forward = (getattr(model, "_orig_mod", model) if inner is None else inner).forward
    return "attention_mask" in inspect.signature(forward).parameters


def may_leave_weights_unused(model: Any) -> bool:
    """A batch of text skips a vision or audio tower, and LayerDrop skips layers."""
    return model is not None and any(
        (inner.config.get_text_config() is not inner.config and inner.config.sub_configs)
        or any(value for key, value in vars(inner.config).items() if key.endswith("layerdrop"))
        for inner in stock_models(model)
    )


@contextmanager
def dry_run(model: torch.nn.Module) -> Iterator[None]:
    """For forward passes that must not affect the run: no dropout, no gradients."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def rounding_tolerance(model: torch.nn.Module, autocast: bool) -> float:
    """The relative error up to which two forward passes count as the same."""
    full_width = all(weight.element_size() >= 4 for weight in model.parameters())
    return 1e-4 if full_width and not autocast else 3e-2
