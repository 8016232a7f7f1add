"""Makes a function of CPU tensors into one device operator, with one more for its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from habana_frameworks.torch import _device


def fused_operator(
    name: str,
    inputs: list[str],
    settings: str,
    function: Callable[..., torch.Tensor],
    shape: Callable[..., Any] = lambda first, *_: first.shape,
    is_linear: bool = False,
) -> Callable[..., torch.Tensor]:
    """`inputs` get gradients and `settings`, in schema form, don't.

    An input whose name ends in `[]` is a list. `shape` gives the result's. The gradient comes
    from running `function` again. If that `is_linear` in its one input, the input is not kept.
    """
    count = len(inputs)
    tensors = (f"Tensor[] {n[:-2]}" if n.endswith("[]") else f"Tensor {n}" for n in inputs)
    parameters = ", ".join([*tensors, settings]).rstrip(", ")

    def forward(*arguments: Any) -> torch.Tensor:
        return function(*arguments).contiguous()

    def backward(grad: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
        excluded = torch._C._dispatch_tls_local_exclude_set()
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
            given = tree_map(lambda tensor: tensor.detach().requires_grad_(), arguments[:count])
            result, leaves = function(*given, *arguments[count:]), tree_leaves(given)
            # Cloned, since a gradient may be a view of `grad`, which is only lent.
            return [
                gradient.clone(memory_format=torch.contiguous_format)
                for gradient in torch.autograd.grad(result, leaves, grad)
            ]

    library = _device.fused_operators
    library.define(f"{name}({parameters}) -> Tensor")
    library.define(f"{name}_backward(Tensor grad, {parameters}) -> Tensor[]")
    library.impl(name, forward, "CPU")
    library.impl(f"{name}_backward", backward, "CPU")
    library.impl(name, lambda *given: given[0].new_empty(shape(*given)), "Meta")
    library.impl(
        f"{name}_backward",
        lambda _, *given: [t.new_empty(t.shape) for t in tree_leaves(given[:count])],
        "Meta",
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        leaves, ctx.layout = tree_flatten(tuple(inputs[:count]))
        ctx.save_for_backward(*() if is_linear else leaves)
        ctx.settings = inputs[count:]

    def differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernel = getattr(_device.native, f"{name}_backward")
        kept = [grad] if is_linear else ctx.saved_tensors
        found = kernel(grad, *tree_unflatten(kept, ctx.layout), *ctx.settings)
        return (*tree_unflatten(found, ctx.layout), *[None] * len(ctx.settings))

    operator: Callable[..., torch.Tensor] = getattr(_device.native, name).default
    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)  # type: ignore[arg-type]
    return operator
