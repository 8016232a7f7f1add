"""Keeps one arguments object's side effects from reaching the next."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from optimum_gaudi_ext.modeling.versions import TRANSFORMERS_RELEASE
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.training.flags.options import flag_variables

# Transformers 5 sets this for good, for model loading; we hold it until the next arguments.
# Transformers 4 talks to Accelerate through what it sets, so there everything stays.
_SET_BY_PARENT = ("FSDP_CPU_RAM_EFFICIENT_LOADING",) if TRANSFORMERS_RELEASE >= (5,) else ()


@contextmanager
def isolated(arguments: Any) -> Iterator[None]:
    """Wraps the parent's `__post_init__`."""
    # The parent edits these in place, and they may be the caller's or another object's.
    arguments.accelerator_config = copy.copy(arguments.accelerator_config)
    arguments.fsdp_config = copy.copy(arguments.fsdp_config)
    states = [(state, dict(state._shared_state)) for state in (PartialState, AcceleratorState)]
    try:
        with environment.restored_on_failure(), environment.restored(*_SET_BY_PARENT):
            yield
    except BaseException:
        for state, before in states:
            state._shared_state.clear()
            state._shared_state.update(before)
        if arguments.deepspeed:
            unset_hf_deepspeed_config()
        raise
    if arguments.deepspeed_plugin is None and not arguments.accelerator_config.use_configured_state:
        unset_hf_deepspeed_config()  # Earlier ZeRO-3 arguments would shard every new model.


@contextmanager
def keeping_configured_state_flag(accelerator_config: Any) -> Iterator[None]:
    """The parent removes the flag, so a copy would reset the very state that it protects."""
    configured = getattr(accelerator_config, "use_configured_state", False)
    yield
    if configured:
        accelerator_config.use_configured_state = True


@contextmanager
def engine_variables_held(arguments: Any) -> Iterator[None]:
    """Wraps the making of an `Accelerator`, which would hand its engine on to later arguments."""
    environment.hold(flag_variables(arguments))  # Later arguments may have taken them back.
    with environment.restored("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"):
        yield
    if arguments.fsdp_plugin_args is not None:  # This one is read during training too.
        environment.hold({**flag_variables(arguments), "ACCELERATE_USE_FSDP": "true"})
