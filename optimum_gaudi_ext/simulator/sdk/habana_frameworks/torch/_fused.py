"""Makes a function of CPU tensors into one device operator, with one more for its gradient."""

from collections.abc import Callable
from typing import Any

import torch

from habana_frameworks.torch import _device


def fused_operator(
    name: str, inputs: list[str], settings: str, function: Callable[..., torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """`inputs` get gradients and `settings`, in schema form, don't.

    The result is shaped like the first input. The gradient comes from running `function` again.
    """
    count = len(inputs)
    parameters = ", ".join([*(f"Tensor {tensor}" for tensor in inputs), settings]).rstrip(", ")

    def forward(*arguments: Any) -> torch.Tensor:
        return function(*arguments).contiguous()

    def backward(grad: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
        excluded = torch._C._dispatch_tls_local_exclude_set()
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in arguments[:count]]
            result = function(*leaves, *arguments[count:])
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
    library.impl(name, lambda first, *_: first.new_empty(first.shape), "Meta")
    library.impl(
        f"{name}_backward", lambda _, *given: [t.new_empty(t.shape) for t in given[:count]], "Meta"
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.settings = inputs[count:]

    def differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernel = getattr(_device.native, f"{name}_backward")
        return (*kernel(grad, *ctx.saved_tensors, *ctx.settings), *[None] * len(ctx.settings))

    operator: Callable[..., torch.Tensor] = getattr(_device.native, name).default
    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)  # type: ignore[arg-type]
    return operator
