from habana_frameworks.torch import _device, hpu

__all__ = ["hpu", "mark_step"]


def mark_step(device_str: str = "", sync: bool = False) -> None:
    """Close the pending graph. Does nothing in eager mode."""
    if _device.LAZY:
        _device.native.cut_graph()
