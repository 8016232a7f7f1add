"""Gathers facts about the host, without loading the SDK or taking a card."""

import importlib.metadata
import importlib.util
import os
import re
from dataclasses import replace

from optimum_gaudi_ext.planning.inputs import Host
from optimum_gaudi_ext.planning.mode import LAZY_MODE_VARIABLE
from optimum_gaudi_ext.runtime import autocast_lists, environment, launcher, sdk


def read_host(asks_the_sdk: bool = True) -> Host:
    """While its import has only begun, the SDK can't be asked."""
    installed = sdk.is_installed()
    user_ops, declared_ops = autocast_lists.current()
    host = Host(
        sdk_installed=installed,
        incomplete_sdk=sdk.incomplete_install(),
        sdk_version=_sdk_version() if installed else None,
        loaded_mode=sdk.loaded_mode() if asks_the_sdk else None,
        lazy_mode_variable=os.environ.get(LAZY_MODE_VARIABLE),
        accelerate_use_cpu=environment.is_true("ACCELERATE_USE_CPU"),
        local_ranks=launcher.local_size() or 1,
        visible_modules=launcher.visible_modules(),
        user_ops=user_ops,
        declared_ops=declared_ops,
    )
    return with_devices(host) if asks_the_sdk else host


def with_devices(host: Host) -> Host:
    """Add the cards and any other accelerator, if it is safe to ask by now."""
    if host.sdk_installed and not sdk.is_loaded():
        return host
    cards = sdk.card_count() if host.sdk_installed else 0
    return replace(host, cards=cards, other_accelerator=None if cards else _other_accelerator())


def _sdk_version() -> tuple[int, int] | None:
    try:
        match = re.match(r"(\d+)\.(\d+)", importlib.metadata.version("habana-torch-plugin"))
    except importlib.metadata.PackageNotFoundError:
        return None
    return (int(match[1]), int(match[2])) if match else None


def _other_accelerator() -> str | None:
    import torch

    if importlib.util.find_spec("torch_xla"):
        return "xla"
    if not torch.accelerator.is_available():
        return None
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator and accelerator.type != "hpu" else None
