"""Keeps our own working files out of what the trainer uploads to the Hub."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from transformers import trainer

from optimum_gaudi_ext.runtime.attributes import swapped

# The description of a `train` run, and saves that are under way or were killed.
PRIVATE_FILES = (".gaudi-*", ".partial-*", ".switch/*")


def private_files_left_out() -> AbstractContextManager[None]:
    """The trainer has no hook for what it uploads, so the function that it calls is wrapped."""
    names: Any = trainer
    if hasattr(names, "upload_folder"):  # Transformers 5.3.
        return swapped(names, "upload_folder", functools.partial(_upload, names.upload_folder))
    api = copy.copy(names.hf_api())
    api.upload_folder = functools.partial(_upload, names.hf_api().upload_folder)
    return swapped(names, "hf_api", lambda: api)


def _upload(upload: Callable[..., Any], *, ignore_patterns: Any = (), **keywords: Any) -> Any:
    return upload(ignore_patterns=[*ignore_patterns, *PRIVATE_FILES], **keywords)
