"""The `Accelerator` of a program's own loop, as a `GaudiAccelerator`."""

import inspect
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from accelerate.state import PartialState

from optimum_gaudi_ext.patching import early_load, flags, models, own_classes
from optimum_gaudi_ext.patching.adoption import adopt, stock_class
from optimum_gaudi_ext.training.accelerator import GaudiAccelerator


class Adopted:
    """It loads what Accelerate would, and fails where that would: the program can't be told."""

    _checks_pickles = False

    def _ready_model(self, model: Any) -> None:
        if self._on_hpu:  # type: ignore[attr-defined]
            models.replace_attention_in(model)
        super()._ready_model(model)  # type: ignore[misc]

    def load_state(self, *positional: Any, **keywords: Any) -> Any:
        loaded = super().load_state(*positional, **keywords)  # type: ignore[misc]
        if loaded is None and stock_class(type(self)).load_state is Accelerator.load_state:
            raise FileNotFoundError("load_state found no state to load.")
        return loaded


def take_over(accelerator: Any, stock: Callable[..., None], positional: Any, keywords: Any) -> bool:
    if isinstance(accelerator, GaudiAccelerator) or own_classes.are_named:
        return False
    given = inspect.signature(stock).bind(accelerator, *positional, **keywords).arguments
    chosen = PartialState._shared_state.get("device")  # By earlier arguments, for one.
    is_elsewhere = given.get("cpu") or (chosen and chosen.type != "hpu")
    if not flags.given() and (is_elsewhere or not early_load.has_a_card()):
        return False
    adopt(accelerator, GaudiAccelerator, Adopted)
    with early_load.kept_from_children():
        GaudiAccelerator.__init__(accelerator, *positional, **keywords)
    return True
