"""TRL's SFT and DPO classes on Gaudi. Needs the `trl` extra."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optimum_gaudi_ext.runtime.imports import sdk_held_back
from optimum_gaudi_ext.training.arguments import GaudiArgumentsMixin
from optimum_gaudi_ext.training.fields import flag
from optimum_gaudi_ext.training.trainer import GaudiTrainerMixin

try:
    with sdk_held_back():
        from transformers.training_args import TrainingArguments
        from trl.trainer.dpo_config import DPOConfig
        from trl.trainer.dpo_trainer import DPOTrainer
        from trl.trainer.sft_config import SFTConfig
        from trl.trainer.sft_trainer import SFTTrainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. These classes need `pip install trl`.") from error

__all__ = ["GaudiDPOConfig", "GaudiDPOTrainer", "GaudiSFTConfig", "GaudiSFTTrainer"]


class _TrlArguments(GaudiArgumentsMixin):
    if TYPE_CHECKING:  # The command-line parser would take these for the flags' types.
        bf16: Any
        model_init_kwargs: Any

    def __post_init__(self) -> None:
        if self.bf16 is None:  # TRL's own default, which it would apply after the plan is made.
            self.bf16 = not self.fp16
        super().__post_init__()


class _TrlTrainer(GaudiTrainerMixin):
    def __init__(self, model: Any = None, *positional: Any, **keywords: Any) -> None:
        if isinstance(model, str):
            if not any(
                isinstance(given, TrainingArguments) for given in (*positional, *keywords.values())
            ):
                keywords["args"] = self._checked_arguments(None)
            for given in (*positional, keywords.get("args")):
                _load_on_the_cpu(given)
        super().__init__(model, *positional, **keywords)

    def create_accelerator_and_postprocess(self) -> None:
        _load_on_the_cpu(self.args)  # For the reference model, which DPO loads after this.
        super().create_accelerator_and_postprocess()


def _load_on_the_cpu(args: Any) -> None:
    """TRL's device map and Hub kernels both refuse the HPU."""
    if isinstance(args, _TrlArguments) and args.gaudi_plan.device == "hpu":
        given = args.model_init_kwargs or {}
        args.model_init_kwargs = {"device_map": None, "use_kernels": False, **given}


def _bf16_flag() -> Any:
    """TRL's needs a value, and old commands pass it bare."""
    return flag(None, "Train in bf16. Unset, it is on unless --fp16 is.", nargs="?", const=True)


@dataclass(repr=False)
class GaudiSFTConfig(_TrlArguments, SFTConfig):
    """`trl.SFTConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


@dataclass(repr=False)
class GaudiDPOConfig(_TrlArguments, DPOConfig):
    """`trl.DPOConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


class GaudiSFTTrainer(_TrlTrainer, SFTTrainer):
    """`trl.SFTTrainer`, with what `GaudiTrainer` adds."""

    _arguments_class = GaudiSFTConfig


class GaudiDPOTrainer(_TrlTrainer, DPOTrainer):
    """`trl.DPOTrainer`, with what `GaudiTrainer` adds."""

    _arguments_class = GaudiDPOConfig
