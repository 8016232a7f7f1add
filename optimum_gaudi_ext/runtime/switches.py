"""Torch's process-wide switches that flags set."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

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


@contextmanager
def uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def compiled_autograd(backend: str | None, dynamic: bool | None) -> Iterator[None]:
    """Backward passes in this block are traced and compiled whole."""
    from torch._dynamo import compiled_autograd

    options = {"inference": False} if backend == "hpu_backend" else None
    compiler = functools.partial(torch.compile, backend=backend, dynamic=dynamic, options=options)
    with compiled_autograd._enable(compiler):
        yield
