"""A copy of a model on the meta device, which runs the stock code and computes only shapes.

It has no kernel of ours, no hook and no recomputation, and each token visits only its own experts.
Running it leaves the model as it is.
"""

import copy
from types import MethodType
from typing import Any

import torch
from torch.nn import Linear, Module, Parameter
from transformers import PretrainedConfig

from optimum_gaudi_ext.modeling.own_code import any_is_own, home_of

# Any other `forward` may change things outside the model. The last is a Hub model's own code.
_LAYERS = ("torch.nn.", "transformers.", "kernels.", "peft.", "transformers_modules.")
_NARROW_LINEARS = ("bitsandbytes", "intel_transformer_engine")
_FORWARDS = ("forward", "_original_forward")
_HOOKS = {name for name in vars(Module()) if "hooks" in name}
_NOT_COPIED = {*_FORWARDS, *_HOOKS, "_compiled_call_impl"}
_SETTINGS = {
    "_attn_implementation_internal": "eager",
    "_experts_implementation_internal": "batched_mm",
    "output_router_logits": False,  # Hooks collect them.
}


class NoSkeleton(Exception):
    pass


def skeleton_of(model: Module) -> Any:
    return _Copier()(model)


class _Copier:
    """`deepcopy` would also copy whatever else a layer refers to, perhaps on the card."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._configs: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, Module):
            return self._module(value)
        if isinstance(value, torch.Tensor):  # ZeRO-3 keeps the whole shape aside.
            shape = getattr(value, "ds_shape", value.shape)
            return self._made.setdefault(id(value), _like(value, shape))
        if isinstance(value, PretrainedConfig):
            return _plain(copy.deepcopy(value, self._configs))
        if isinstance(value, MethodType) and isinstance(value.__self__, Module):
            return MethodType(value.__func__, self(value.__self__))
        if isinstance(value, dict):
            return {key: self(part) for key, part in value.items()}
        return type(value)(map(self, value)) if type(value) in (list, tuple, set) else value

    def _module(self, module: Any) -> Any:
        held, kind = vars(module), type(module)
        if inner := module._modules.get("_orig_mod"):  # Below `torch.compile`.
            return self(inner)
        is_narrow = kind.__module__.startswith(_NARROW_LINEARS) and "in_features" in held
        if not is_narrow:
            _require_stock_work(module)
        made = self._made[id(module)] = object.__new__(Linear if is_narrow else kind)
        Module.__init__(made)
        if is_narrow:  # Its weight may be packed.
            weight = _like(module.weight, (module.out_features, module.in_features), torch.float32)
            bias = self(module._parameters.get("bias"))
            vars(made)["_parameters"].update(weight=weight, bias=bias)
            return made
        vars(made).update(self({name: held[name] for name in held.keys() - _NOT_COPIED}))
        vars(made)["training"] = True
        if "gradient_checkpointing" in held:
            vars(made)["gradient_checkpointing"] = False
        return made


def _require_stock_work(module: Any) -> None:
    held, name = vars(module), type(module).__name__
    assigned = (held[one] for one in _FORWARDS if one in held)
    if not home_of(type(module).forward).startswith(_LAYERS) or any_is_own(assigned):
        raise NoSkeleton(f"{name} has a forward pass of its own")
    if held.get("layerdrop"):
        raise NoSkeleton(f"{name} drops layers at random")
    if "num_experts" in held and "is_transposed" not in held:  # Outside the experts' interface.
        shapes = (getattr(w, "ds_shape", w.shape) for w in module.parameters(recurse=False))
        if any(len(shape) == 3 for shape in shapes):
            raise NoSkeleton(f"{name} may run experts that no token chose")


def on_meta(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """Floats are in fp32, so that no autocast is needed."""
    return torch.empty(
        shape, dtype=torch.float32 if dtype.is_floating_point else dtype, device="meta"
    )


def _like(tensor: torch.Tensor, shape: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    made = on_meta(shape, dtype or tensor.dtype)
    return Parameter(made, tensor.requires_grad) if isinstance(tensor, Parameter) else made


def _plain(config: Any) -> Any:
    held = vars(config)
    held.update({name: value for name, value in _SETTINGS.items() if name in held})
    for part in held.values():
        if isinstance(part, PretrainedConfig):
            _plain(part)
    return config
