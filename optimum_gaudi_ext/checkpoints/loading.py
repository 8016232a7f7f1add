"""What a resumed model needs beyond what the stock loaders do."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_utils import PreTrainedModel

from optimum_gaudi_ext.checkpoints.generators import Generators
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.attributes import swapped


@contextmanager
def compiled_names_accepted(model: Any) -> Iterator[None]:
    """A stock Trainer saves a compiled model's weights under names that start with a prefix."""

    def strip_prefix(_: Any, weights: dict[str, Any], *__: Any) -> None:
        for name in [name for name in weights if name.startswith("_orig_mod.")]:
            weights[name.removeprefix("_orig_mod.")] = weights.pop(name)

    with ExitStack() as stack:
        if model is not None and not hasattr(model, "_orig_mod"):
            stack.enter_context(model.register_load_state_dict_pre_hook(strip_prefix))
        yield


def load_renamed_weights(model: Any, checkpoint: str, missing: Collection[str]) -> bool:
    """Many models are saved under their Hub names, which only `from_pretrained` translates.

    Returns whether it found all of `missing`.
    """
    if not isinstance(model, PreTrainedModel):
        return False
    own = model.state_dict()
    dtypes = (own[name].dtype for name in missing if own[name].is_floating_point())
    loaded: Any = type(model).from_pretrained(
        checkpoint,
        config=copy.deepcopy(model.config),
        dtype=max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32),
        output_loading_info=True,
    )
    saved, found = loaded[0].state_dict(), set(missing) - set(loaded[1]["missing_keys"])
    model.load_state_dict({name: saved[name] for name in found & saved.keys()}, strict=False)
    return found == set(missing)


def load_fsdp1_adapter(model: Any, checkpoint: str) -> bool:
    """Accelerate would load nothing: PEFT does not know its layers within FSDP 1's wrappers.

    Returns whether `model` is such a model.
    """
    if not (isinstance(model, FullyShardedDataParallel) and hasattr(model, "peft_config")):
        return False
    adapter, file = model.active_adapter, Path(checkpoint, "adapter_model.safetensors")
    saved = load_file(file) if file.exists() else {}
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    names = [re.sub(r"_(fsdp|checkpoint)_wrapped_module\.", "", name) for name in trained]
    own_part = rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)"
    weights = {name: saved.get(re.sub(own_part, "", name)) for name in names}
    if missing := [name for name, weight in weights.items() if weight is None]:
        raise GaudiError(
            f"Under FSDP 1, an adapter is loaded from {file}, which has no {missing[0]}. Start "
            "a new run, with version 2 in --fsdp_config."
        )
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        model.load_state_dict(weights, strict=False)
    return True


def make_fsdp1_state(accelerator: Any, model: Any, optimizer: Any) -> None:
    """A sharded checkpoint fills only the state that is there, and a new optimizer has none."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin and not accelerator.is_fsdp2 and plugin.state_dict_type.name == "SHARDED_STATE_DICT":
        get_optimizer_state_dict(model, getattr(optimizer, "optimizer", optimizer))


@contextmanager
def stateless_optimizers_loadable(optimizers: Iterable[Any]) -> Iterator[None]:
    """FSDP 2's loader takes the device from a tensor of the state, and plain SGD has none."""
    plain = (getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers)
    stateless = [o for o in plain if type(o) is torch.optim.SGD and not o.defaults["momentum"]]
    for optimizer in stateless:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                optimizer.state[weight]["placeholder"] = weight.detach()
    try:
        yield
    finally:
        for optimizer in stateless:
            optimizer.state.clear()


def warm_up_ddp(model: Any, step: Callable[[], Any]) -> None:
    """Take a step that leaves no trace, but in DDP, which regroups gradients after its first.

    Among three ranks or more, the grouping decides the order of each sum, and so its last bits.
    """
    ddp = getattr(model, "_orig_mod", model)
    if not isinstance(ddp, DistributedDataParallel) or ddp.find_unused_parameters:
        return
    device = torch.get_device_module(ddp.device_type)
    device_state = device.get_rng_state() if ddp.device_type != "cpu" else None
    buffers = [buffer.clone() for buffer in ddp.buffers()]
    with Generators().kept(), swapped(ddp, "require_backward_grad_sync", True):
        step()
    ddp.zero_grad(set_to_none=False)
    with torch.no_grad():
        for buffer, before in zip(ddp.buffers(), buffers, strict=True):
            buffer.copy_(before)
    if device_state is not None:
        device.set_rng_state(device_state)
