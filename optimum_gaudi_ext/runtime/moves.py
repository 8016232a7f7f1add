"""In lazy mode a move makes new parameters, which an earlier optimizer knows nothing of.

The SDK forwards an old parameter to its successor, but a tied one to a copy that no module has.
"""

import weakref

import torch
from torch.utils.weak import WeakIdKeyDictionary

_places = WeakIdKeyDictionary()  # A parameter -> its module, and its name there.


def note_places(model: torch.nn.Module) -> None:
    """Before the move."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_cpu:
                _places[weight] = (weakref.ref(module), name)


def follow_moves(optimizer: torch.optim.Optimizer) -> None:
    """After the move, and after the ties are restored."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            module, name = _places.get(old, (lambda: None, ""))
            new = getattr(module(), name, None)
            if new is not None and new is not old:
                group["params"][index] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
