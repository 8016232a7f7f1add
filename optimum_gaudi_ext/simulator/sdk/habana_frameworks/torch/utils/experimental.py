from enum import Enum

from habana_frameworks.torch import _device

synDeviceType = Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDevice{_device.GENERATION.capitalize()}"]
