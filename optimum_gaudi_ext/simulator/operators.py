"""Which of torch's operators a card would hand to the CPU.

`operators.txt` has the names that SDK 1.19 registers or documents, without in-place forms. It says
nothing of dtypes, and later releases have more.
"""

import functools
from pathlib import Path

_NOT_IN_EAGER_MODE = {"index_add"}
# Stock attention reaches these only here. On a card, the SDK has its own way into `sdpa`.
_OURS_ALONE = "_scaled_dot_product_flash_attention_for_cpu"


@functools.cache
def _on_the_card() -> set[str]:
    return set(Path(__file__).with_suffix(".txt").read_text().split())


@functools.cache
def falls_back_to_the_cpu(operator: str, mode: str | None) -> bool:
    """`operator` is a name such as `aten::histc`."""
    import torch

    namespace, _, name = operator.partition("::")
    plain = name if name.endswith("__") else name.removesuffix("_")
    if namespace != "aten" or name.startswith(_OURS_ALONE):
        return False
    if plain in _on_the_card():
        return mode == "eager" and plain in _NOT_IN_EAGER_MODE
    # Torch builds a composite from other operators, on a device that lacks it.
    packet, has = getattr(torch.ops.aten, name), torch._C._dispatch_has_kernel_for_dispatch_key
    overloads = [getattr(packet, overload).name() for overload in packet.overloads()]
    return any(
        has(each, "CPU")
        and not (has(each, "CompositeExplicitAutograd") or has(each, "CompositeImplicitAutograd"))
        for each in filter(torch._C._dispatch_has_kernel, overloads)
    )
