"""Gives our classes to a program that never imports them. Only `run` and `rehearse` use it.

Each patch waits for its library's import, so a process that trains nothing pays next to nothing.
"""

import functools
import operator
import pkgutil
import sys
from types import ModuleType
from typing import NamedTuple

from optimum_gaudi_ext.patching import early_load
from optimum_gaudi_ext.patching.import_hooks import after_import
from optimum_gaudi_ext.planning.messages import report


class Patch(NamedTuple):
    module: str
    function: str  # Of this folder. It is imported, and called with the module, once that is.
    needs: tuple[str, ...] = ()  # The module's names that a release may drop without a word.
    lost: str = ""


PATCHES = (
    Patch(
        "torch.distributed.launcher.api",
        "launchers:patch_torchrun",
        ("launch_agent",),
        "a launcher under --cards starts the job again",
    ),
    Patch(
        "trl.cli.commands.training",
        "launchers:patch_trl_command",
        ("TrainingCommand", "subprocess"),
        "`trl` counts the cards and starts its processes itself",
    ),
    Patch("transformers.training_args", "stock_classes:patch_arguments"),
    Patch("transformers.trainer", "stock_classes:patch_trainer"),
    Patch("transformers.trainer_seq2seq", "stock_classes:patch_seq2seq_trainer"),
    Patch("accelerate.accelerator", "stock_classes:patch_accelerator"),
    Patch("sentence_transformers", "stock_classes:patch_sentence_transformers"),
    *(
        Patch(f"trl.trainer.{method}_trainer", "stock_classes:patch_trl_trainer")
        for method in ("sft", "dpo", "kto", "reward", "grpo", "rloo")
    ),
    Patch("transformers.modeling_utils", "models:patch_loading"),
    Patch(
        "transformers.modeling_utils",
        "models:patch_attention",
        ("PreTrainedModel._check_and_adjust_attn_implementation",),
        "a request for FlashAttention is not replaced",
    ),
    Patch("trl.trainer.utils", "models:patch_trl_loading"),
    Patch("optimum_gaudi_ext.training.arguments", "own_classes:patch_arguments"),
    Patch("optimum_gaudi_ext.training.trainer", "own_classes:patch_trainer"),
    Patch("optimum_gaudi_ext.training.accelerator", "own_classes:patch_accelerator"),
)


@functools.cache
def install() -> None:
    """For good. The patches act while `flags.are_handed_down()`."""
    early_load.install()
    for patch in PATCHES:
        after_import(patch.module, functools.partial(_apply, patch))


def _apply(patch: Patch, module: ModuleType) -> None:
    for name in patch.needs:
        try:
            operator.attrgetter(name)(module)
        except AttributeError:
            library = sys.modules[patch.module.partition(".")[0]]
            report([f"{library.__name__} {library.__version__} has no {name}, so {patch.lost}."])
            return
    pkgutil.resolve_name(f"{__name__}.{patch.function}")(module)
