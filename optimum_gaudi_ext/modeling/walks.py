"""Quick walks over a model, for what is asked at each step. A large one has thousands of layers."""

from typing import Any

import torch
from torch.nn import Module
from transformers.modeling_utils import PreTrainedModel


def modules_of(model: torch.nn.Module) -> list[Any]:
    """`model.modules()`, which takes several times as long, as it makes up their names."""
    found: dict[int, Any] = {id(None): None}
    left: list[Any] = [model]
    while left:
        if (key := id(module := left.pop())) not in found:
            found[key] = module
            if children := module._modules:
                left += reversed(children.values())
    return list(found.values())[1:]


def parameters_of(model: torch.nn.Module) -> list[Any]:
    """`model.parameters()`, in its order, which decides the last bits of a norm."""
    kind = type(model)
    if (
        kind.parameters is not Module.parameters
        or kind.named_parameters is not Module.named_parameters
    ):
        return list(model.parameters())
    found = {id(w): w for module in modules_of(model) for w in module._parameters.values()}
    found.pop(id(None), None)
    return list(found.values())


def start_training(model: torch.nn.Module) -> None:
    """`model.train()`, unless that would change nothing."""
    plain = Module.train
    for module in modules_of(model):
        own = module.__dict__.get("train") or type(module).train
        is_plain = own is plain or (own is PreTrainedModel.train and not module.use_kernels)
        if not (module.training and is_plain):
            model.train()
            return


class QuickTrain:
    """Within this, the first `model.train()` is `start_training`. The stock step makes one."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def __enter__(self) -> None:
        vars(self._model).setdefault("train", self)

    def __call__(self, mode: bool = True) -> torch.nn.Module:
        self.__exit__()
        if not mode:
            return self._model.train(mode)
        start_training(self._model)
        return self._model

    def __exit__(self, *_: object) -> None:
        if vars(self._model).get("train") is self:
            del vars(self._model)["train"]
