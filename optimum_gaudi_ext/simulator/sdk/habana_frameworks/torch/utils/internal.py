from habana_frameworks.torch import _device


def is_lazy() -> bool:
    return _device.LAZY
