"""What a plan is made from, besides the Gaudi config: the request, and facts about the host."""

from dataclasses import dataclass
from typing import Literal

SdkMode = Literal["lazy", "eager"]
Mode = Literal["lazy", "eager", "compile"]


@dataclass(frozen=True)
class Options:
    """The flags that bear on the plan. `None` means that the user did not say."""

    use_habana: bool | None = None
    use_lazy_mode: bool | None = None
    use_cpu: bool = False
    torch_compile: bool = False
    compile_backend: str | None = None
    mixed_precision: str = "no"
    pure_bf16: bool = False
    fp8: bool = False
    cpu_amp: bool = False
    deepspeed: bool = False
    zero3: bool = False
    fsdp: bool = False
    ddp_backend: str | None = None
    gaudi_config_name: str | None = None
    chosen_optimizer: str | None = None
    clips_gradients: bool = True


@dataclass(frozen=True)
class OpLists:
    """Autocast's operators. `None` stands for a list that is left as it is."""

    bf16: tuple[str, ...] | None = None
    fp32: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Host:
    sdk_installed: bool = False
    incomplete_sdk: str | None = None  # Where a package of its name lacks its contents.
    sdk_version: tuple[int, int] | None = None
    # The mode of an SDK that was loaded before this plan was asked for.
    loaded_mode: SdkMode | None = None
    # Both unknown until the SDK has loaded: asking torch earlier would lock the HPU out.
    cards: int | None = None
    other_accelerator: str | None = None
    lazy_mode_variable: str | None = None
    accelerate_use_cpu: bool = False
    local_ranks: int = 1
    visible_modules: int | None = None
    # The lists in the files that the user's own variables name.
    user_ops: OpLists = OpLists()
    # The lists that this package declared when it loaded the SDK.
    declared_ops: OpLists = OpLists()
