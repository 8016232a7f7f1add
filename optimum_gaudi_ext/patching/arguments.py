"""A program's own `TrainingArguments`, with our set-up around the stock one."""

from typing import Any

from transformers.training_args import OptimizerNames

from optimum_gaudi_ext.patching import early_load, flags, gpu_settings, hidden_fields, own_classes
from optimum_gaudi_ext.patching.adoption import adopt, stock_class
from optimum_gaudi_ext.training.arguments import GaudiArgumentsMixin, GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.options import read_options

_ADDED = (hidden_fields.STORE, "_gaudi_plan", "_gaudi_config")


class Adopted(hidden_fields.HiddenFields):  # type: ignore[misc]
    """They show and store only the program's fields, so that it can read them back without us."""

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = super().to_dict()
        values.pop("gaudi_filled_fields", None)
        return values

    def __reduce_ex__(self, protocol: Any) -> Any:
        state: Any = self.__getstate__()
        kept = {name: value for name, value in state.items() if name not in _ADDED}
        return object.__new__, (stock_class(type(self)),), kept


def take_over(arguments: Any, *_: Any) -> bool:
    if isinstance(arguments, GaudiArgumentsMixin):
        return False
    on_a_gaudi = _is_for_a_gaudi(arguments)
    if not (on_a_gaudi or flags.given()):
        return False
    if on_a_gaudi:
        gpu_settings.replace_in(arguments)
        # A member, and no string, is what earlier arguments filled in and a copy has brought.
        is_filled = arguments.optim is OptimizerNames.ADAMW_TORCH
        default = arguments.optim if is_filled else type(arguments).optim
        arguments.optim = gpu_settings.optimizer_for(arguments.optim, default)
    arguments.logging_nan_inf_filter = None  # Stock's default, which would hide a NaN.
    searches = arguments.ddp_find_unused_parameters
    adopt(arguments, GaudiTrainingArguments, Adopted)
    with early_load.kept_from_children():
        GaudiArgumentsMixin.__post_init__(arguments)
    arguments.ddp_find_unused_parameters = searches  # Its model may need stock's default.
    return True


def _is_for_a_gaudi(arguments: Any) -> bool:
    asked: Any = object.__new__(GaudiTrainingArguments)  # With the defaults of our fields.
    vars(asked).update({n: v for n, v in vars(arguments).items() if n not in hidden_fields.NAMES})
    own_classes.apply_flags(asked)
    options = read_options(asked)
    if options.use_cpu or options.use_habana is False:
        return False
    return early_load.has_a_card(
        use_lazy_mode=options.use_lazy_mode,
        torch_compile=options.torch_compile,
        mixed_precision="no" if options.deepspeed else options.mixed_precision,
        gaudi_config_name=options.gaudi_config_name,
    )
