"""Torch's process-wide switches that flags set."""

from collections.abc import Mapping

import torch

DYNAMO_FLAGS = ("cache_size_limit", "inline_inbuilt_nn_modules", "allow_unspec_int_on_nn_module")


def allow_bf16_attention_reduction() -> None:
    # Despite its home, this switch is for the math kernel on any device.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)


def set_dynamo_flags(flags: Mapping[str, object]) -> list[str]:
    """Set those that are not None. Returns a notice for each that this torch lacks."""
    notices = []
    for name, value in flags.items():
        if value is None:
            continue
        from torch._dynamo import config  # Slow to import, and most runs set nothing.

        if hasattr(config, name):
            setattr(config, name, value)
        else:
            notices.append(f"--{name} has no effect: torch {torch.__version__} lacks it. Drop it.")
    return notices
