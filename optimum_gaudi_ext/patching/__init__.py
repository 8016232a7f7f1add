"""Gives our classes to a program that never imports them. Only `run` and `rehearse` use it.

Each patch waits for its library's import, so a process that trains nothing pays next to nothing.
"""

import functools

from optimum_gaudi_ext.patching import early_load
from optimum_gaudi_ext.patching.import_hooks import after_import

# A module, and what is called with it.
_PATCHES = {
    "torch.distributed.launcher.api": "launchers:patch_torchrun",
    "trl.cli.commands.training": "launchers:patch_trl_command",
    "transformers.training_args": "stock_classes:patch_arguments",
    "transformers.trainer": "stock_classes:patch_trainer",
    "transformers.trainer_seq2seq": "stock_classes:patch_seq2seq_trainer",
    "accelerate.accelerator": "stock_classes:patch_accelerator",
    "sentence_transformers": "stock_classes:patch_sentence_transformers",
    **{
        f"trl.trainer.{method}_trainer": "stock_classes:patch_trl_trainer"
        for method in ("sft", "dpo", "kto", "reward", "grpo", "rloo")
    },
    "transformers.modeling_utils": "models:patch_loading",
    "trl.trainer.utils": "models:patch_trl_loading",
    "optimum_gaudi_ext.training.arguments": "own_classes:patch_arguments",
    "optimum_gaudi_ext.training.trainer": "own_classes:patch_trainer",
    "optimum_gaudi_ext.training.accelerator": "own_classes:patch_accelerator",
}


@functools.cache
def install() -> None:
    """For good. The patches act while `flags.are_handed_down()`."""
    early_load.install()
    for module, patch in _PATCHES.items():
        after_import(module, f"{__name__}.{patch}")
