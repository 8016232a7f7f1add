"""Two things that Transformers does within a forward pass, where each would break the graph."""

import functools
from contextlib import suppress
from typing import Any

import torch
from torch._dynamo import config

from optimum_gaudi_ext.modeling.shared_work import models, while_tracing


@functools.cache
def set_aside() -> None:
    _drop_notes_given_once()
    with suppress(ImportError):  # Transformers 4 captures outputs in another way.
        _install_capturing_hooks_while_tracing()


class _WithNotesGivenOnce(set[Any]):
    """They are not listed, since torch 2.11 logs an error if it can't write this set as JSON."""

    def __contains__(self, method: Any) -> bool:
        is_once = getattr(method, "__name__", None) in ("warning_once", "info_once")
        return is_once or super().__contains__(method)


def _drop_notes_given_once() -> None:
    """Such as "use_cache is incompatible with gradient checkpointing"."""
    if hasattr(config, "ignore_logger_methods"):
        config.ignore_logger_methods = _WithNotesGivenOnce(config.ignore_logger_methods)


def _install_capturing_hooks_while_tracing() -> None:
    """Those that collect a router's logits or hidden states come at first use, under a lock."""
    from transformers.utils import output_capturing

    stock = output_capturing.maybe_install_capturing_hooks

    @while_tracing
    def installed(model: int) -> bool:
        if model in models:
            stock(models[model])
        return model in models

    def install(model: Any) -> None:
        if not (torch.compiler.is_compiling() and installed(id(model))):
            stock(model)

    output_capturing.maybe_install_capturing_hooks = install
