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


def private_files_left_out(unpublished: tuple[str, ...]) -> AbstractContextManager[None]:
    """The trainer has no hook for what it uploads, so the function that it calls is wrapped.

    The `unpublished` files are left out of the model, but not of a checkpoint, which needs them.
    """
    names: Any = trainer
    if hasattr(names, "upload_folder"):  # Transformers 5.3.
        upload = functools.partial(_upload, names.upload_folder, unpublished)
        return swapped(names, "upload_folder", upload)
    api = copy.copy(names.hf_api())
    api.upload_folder = functools.partial(_upload, names.hf_api().upload_folder, unpublished)
    return swapped(names, "hf_api", lambda: api)


def _upload(
    upload: Callable[..., Any], unpublished: Any, *, ignore_patterns: Any = (), **keywords: Any
) -> Any:
    left_out = (*PRIVATE_FILES, *(() if keywords.get("path_in_repo") else unpublished))
    return upload(ignore_patterns=[*ignore_patterns, *left_out], **keywords)
