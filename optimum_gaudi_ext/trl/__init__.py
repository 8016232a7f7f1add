"""TRL's trainers on Gaudi. Needs the `trl` extra."""

from dataclasses import dataclass
from typing import Any

from optimum_gaudi_ext.runtime.imports import sdk_held_back
from optimum_gaudi_ext.training.arguments import GaudiArgumentsMixin
from optimum_gaudi_ext.training.flags.fields import flag
from optimum_gaudi_ext.training.trainer import GaudiTrainerMixin
from optimum_gaudi_ext.training.traits import TrainerTraits
from optimum_gaudi_ext.trl import passes, upstream
from optimum_gaudi_ext.trl.losses import StaticDPOLoss, StaticKTOLoss, StaticSFTLoss
from optimum_gaudi_ext.trl.online import OnlineTrainer
from optimum_gaudi_ext.trl.packing import unpack_if_wrong

try:
    with sdk_held_back():
        from trl.trainer.dpo_config import DPOConfig
        from trl.trainer.dpo_trainer import DPOTrainer
        from trl.trainer.grpo_config import GRPOConfig
        from trl.trainer.grpo_trainer import GRPOTrainer
        from trl.trainer.kto_config import KTOConfig
        from trl.trainer.kto_trainer import KTOTrainer
        from trl.trainer.reward_config import RewardConfig
        from trl.trainer.reward_trainer import RewardTrainer
        from trl.trainer.rloo_config import RLOOConfig
        from trl.trainer.rloo_trainer import RLOOTrainer
        from trl.trainer.sft_config import SFTConfig
        from trl.trainer.sft_trainer import SFTTrainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. These classes need `pip install trl`.") from error

__all__ = [
    "GaudiDPOConfig",
    "GaudiDPOTrainer",
    "GaudiGRPOConfig",
    "GaudiGRPOTrainer",
    "GaudiKTOConfig",
    "GaudiKTOTrainer",
    "GaudiRLOOConfig",
    "GaudiRLOOTrainer",
    "GaudiRewardConfig",
    "GaudiRewardTrainer",
    "GaudiSFTConfig",
    "GaudiSFTTrainer",
]


def _bf16_flag() -> Any:
    """TRL's needs a value, and old commands pass it bare."""
    return flag(None, "Train in bf16. Unset, it is on unless --fp16 is.", nargs="?", const=True)


@dataclass
class GaudiSFTConfig(GaudiArgumentsMixin, SFTConfig):
    """`trl.SFTConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


@dataclass
class GaudiDPOConfig(GaudiArgumentsMixin, DPOConfig):
    """`trl.DPOConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


@dataclass
class GaudiKTOConfig(GaudiArgumentsMixin, KTOConfig):
    """`trl.KTOConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


@dataclass
class GaudiRewardConfig(GaudiArgumentsMixin, RewardConfig):
    """`trl.RewardConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


@dataclass
class GaudiGRPOConfig(GaudiArgumentsMixin, GRPOConfig):
    """`trl.GRPOConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


@dataclass
class GaudiRLOOConfig(GaudiArgumentsMixin, RLOOConfig):
    """`trl.RLOOConfig`, plus the Gaudi flags."""

    bf16: bool | None = _bf16_flag()  # type: ignore[assignment]


class GaudiSFTTrainer(GaudiTrainerMixin, StaticSFTLoss, SFTTrainer):
    """`trl.SFTTrainer`, with what `GaudiTrainer` adds."""

    _gaudi_upstream = upstream.SFT
    gaudi_traits = TrainerTraits(
        GaudiSFTConfig,
        scales_loss_for_ranks=True,
        passes=passes.of_the_model_alone,
        stock_saving=(SFTTrainer,),
    )

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)
        unpack_if_wrong(self)


class GaudiDPOTrainer(GaudiTrainerMixin, StaticDPOLoss, DPOTrainer):
    """`trl.DPOTrainer`, with what `GaudiTrainer` adds."""

    _gaudi_upstream = upstream.DPO
    gaudi_traits = TrainerTraits(
        GaudiDPOConfig, passes=passes.with_a_reference, stock_saving=(DPOTrainer,)
    )


class GaudiKTOTrainer(GaudiTrainerMixin, StaticKTOLoss, KTOTrainer):
    """`trl.KTOTrainer`, with what `GaudiTrainer` adds."""

    _gaudi_upstream = upstream.KTO
    gaudi_traits = TrainerTraits(GaudiKTOConfig, stock_saving=(KTOTrainer,))


class GaudiRewardTrainer(GaudiTrainerMixin, RewardTrainer):
    """`trl.RewardTrainer`, with what `GaudiTrainer` adds."""

    gaudi_traits = TrainerTraits(
        GaudiRewardConfig, passes=passes.of_the_model_alone, stock_saving=(RewardTrainer,)
    )


class GaudiGRPOTrainer(GaudiTrainerMixin, OnlineTrainer, GRPOTrainer):
    """`trl.GRPOTrainer`, with what `GaudiTrainer` adds."""

    _gaudi_upstream = upstream.GRPO
    gaudi_traits = TrainerTraits(
        GaudiGRPOConfig,
        extra_models=("ref_model", "reward_funcs"),
        applies_buckets=True,
        stock_saving=(GRPOTrainer,),
    )


class GaudiRLOOTrainer(GaudiTrainerMixin, OnlineTrainer, RLOOTrainer):
    """`trl.RLOOTrainer`, with what `GaudiTrainer` adds."""

    _gaudi_upstream = upstream.RLOO
    _rewards_need_log_probs = True  # Its KL penalty is a part of the reward.
    gaudi_traits = TrainerTraits(
        GaudiRLOOConfig,
        extra_models=("ref_model", "reward_funcs"),
        applies_buckets=True,
        stock_saving=(RLOOTrainer,),
    )
