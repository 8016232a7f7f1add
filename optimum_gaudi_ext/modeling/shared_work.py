"""Work on one tensor that several layers need, such as a cast, done once in every mode.

Dynamo can't follow Python state that outlives a call. So it puts an `opaque` function into the
graph as it is, and the backend then runs that function on stand-ins for the tensors, where the
same sharing leaves the work in the graph once.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A tensor -> what was made of it. None of that may be a view of it, or neither would be freed.
made_of = WeakIdKeyDictionary()
# Prepared models by their `id`, since code that dynamo does not trace can't be handed a module.
models: WeakValueDictionary[int, Any] = WeakValueDictionary()


def opaque(function: _Function) -> _Function:
    """For a function that takes and returns only tensors and constants."""
    torch.compiler.allow_in_graph(function)
    return function


def while_tracing(function: _Function) -> _Function:
    """For a function of constants: dynamo calls it as it traces, and adds nothing to the graph."""
    torch.compiler.assume_constant_result(function)
    return function
