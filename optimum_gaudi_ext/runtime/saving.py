"""Keeps files that are saved in lazy mode readable on any machine."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optimum_gaudi_ext.runtime import sdk

_PORTABLE_PROTOCOL = 2


@contextmanager
def portable_pickles() -> Iterator[None]:
    """The lazy SDK's `torch.save` defaults to a protocol that `weights_only` can't read elsewhere.

    The Trainer gives no way to pass one, so `torch.save` is wrapped while it saves.
    """
    if sdk.loaded_mode() != "lazy":
        yield
        return
    sdk_save = torch.save

    @functools.wraps(sdk_save)
    def save(*arguments: Any, **keywords: Any) -> None:
        if len(arguments) < 4:  # The fourth is the protocol.
            keywords.setdefault("pickle_protocol", _PORTABLE_PROTOCOL)
        sdk_save(*arguments, **keywords)

    torch.save = save
    try:
        yield
    finally:
        torch.save = sdk_save
