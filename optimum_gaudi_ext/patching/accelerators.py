"""The `Accelerator` of a program's own loop, as a `GaudiAccelerator`."""

import inspect
from collections.abc import Callable
from typing import Any

from accelerate.state import PartialState

from optimum_gaudi_ext.patching import early_load, flags, own_classes
from optimum_gaudi_ext.patching.adoption import adopt
from optimum_gaudi_ext.training.accelerator import GaudiAccelerator


def take_over(accelerator: Any, stock: Callable[..., None], positional: Any, keywords: Any) -> bool:
    if isinstance(accelerator, GaudiAccelerator) or own_classes.are_named:
        return False
    given = inspect.signature(stock).bind(accelerator, *positional, **keywords).arguments
    chosen = PartialState._shared_state.get("device")  # By earlier arguments, for one.
    is_elsewhere = given.get("cpu") or (chosen and chosen.type != "hpu")
    if not flags.given() and (is_elsewhere or not early_load.has_a_card()):
        return False
    adopt(accelerator, GaudiAccelerator)
    with early_load.kept_from_children():
        GaudiAccelerator.__init__(accelerator, *positional, **keywords)
    return True
