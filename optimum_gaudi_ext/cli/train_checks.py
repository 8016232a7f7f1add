"""What `gaudi-ext train` checks before any work, so that a mistake costs one message."""

import importlib.util
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.planning.messages import GaudiError, report


@contextmanager
def as_flag_errors(about: str = "") -> Iterator[None]:
    """Transformers and torch refuse flags, and the files that they name, with these."""
    try:
        yield
    except GaudiError:
        raise
    except json.JSONDecodeError as error:
        raise GaudiError(f"{_opening(error.doc)!r} is not valid JSON: {error}") from error
    except (ValueError, OSError, ImportError, TypeError, RuntimeError) as error:
        raise GaudiError(f"{about}{error}") from error


def _opening(settings: str) -> str:
    """Enough to know them by. A value may be a secret."""
    return re.split("[:=]", settings)[0][:60]


def check_our_flags(flags: Any) -> None:
    if flags.max_length < 2:
        raise GaudiError(f"--max_length must be 2 or more, not {flags.max_length}.")
    if flags.lora_rank < 0:
        raise GaudiError(f"--lora_rank must be 1 or more, or 0 for none, not {flags.lora_rank}.")
    if flags.lora_rank and not importlib.util.find_spec("peft"):
        raise GaudiError("--lora_rank needs the peft extra: pip install peft.")


def check_flags(arguments: Any) -> None:
    for name in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(arguments, name):
            raise GaudiError(
                f"--{name} would round the weights before they are saved. Drop it; --bf16 covers "
                "evaluation too."
            )
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        if getattr(arguments, name) < 1:
            raise GaudiError(f"--{name} must be 1 or more.")
    if arguments.gradient_accumulation_steps < 1 or not arguments.learning_rate >= 0:
        raise GaudiError(
            "--gradient_accumulation_steps must be 1 or more, and --learning_rate 0 or more."
        )
    if arguments.max_steps == 0 or (arguments.max_steps < 0 and not arguments.num_train_epochs > 0):
        raise GaudiError("There is nothing to do: set --num_train_epochs or --max_steps above 0.")
    if not (arguments.do_train and arguments.do_eval):
        raise GaudiError("This command always trains and evaluates. Drop --do_train and --do_eval.")
    if arguments.metric_for_best_model not in (None, "loss", "eval_loss"):
        raise GaudiError("--metric_for_best_model must be loss, the only metric measured here.")
    checkpoint = arguments.resume_from_checkpoint
    if checkpoint and not Path(checkpoint, "trainer_state.json").is_file():
        raise GaudiError(
            f"--resume_from_checkpoint {checkpoint} is no checkpoint. Name a checkpoint-N folder."
        )
    if arguments.do_predict:
        report(["--do_predict has no effect: there is no test set."], arguments.gaudi_strict)


def check_trainer(trainer: Any) -> None:
    """Try on a stand-in what the trainer would build only after the first evaluation."""
    import torch
    from transformers import get_scheduler
    from transformers.utils.import_utils import is_liger_kernel_available

    arguments = trainer.args
    with as_flag_errors("The optimizer's flags: "):
        trainer.get_optimizer_cls_and_kwargs(arguments, trainer.model)
        betas = (arguments.adam_beta1, arguments.adam_beta2)
        optimizer = torch.optim.AdamW(
            [torch.zeros(1)], arguments.learning_rate, betas, arguments.adam_epsilon
        )
    with as_flag_errors("--lr_scheduler_type and --lr_scheduler_kwargs: "):
        get_scheduler(
            arguments.lr_scheduler_type, optimizer, 1, 10**9, arguments.lr_scheduler_kwargs
        )
    with as_flag_errors("The data loader's flags: "):
        batches = len(trainer.get_train_dataloader())
    if batches == 0:
        raise GaudiError(
            "--dataloader_drop_last leaves no batch. Lower the batch size, or add text."
        )
    if arguments.use_liger_kernel and not is_liger_kernel_available():
        raise GaudiError("--use_liger_kernel needs the liger-kernel package. Drop the flag.")
    if arguments.resume_from_checkpoint:
        _check_checkpoint_fits(Path(arguments.resume_from_checkpoint), trainer.model)


def _check_checkpoint_fits(checkpoint: Path, model: Any) -> None:
    from safetensors import SafetensorError, safe_open

    shapes = {  # PEFT saves without its adapter's name, and ZeRO-3 holds a part of each weight.
        name.replace(".default.", "."): list(getattr(weight, "ds_shape", weight.shape))
        for name, weight in model.state_dict(keep_vars=True).items()
    }
    for file in checkpoint.glob("*.safetensors"):
        try:
            saved: Any = safe_open(file, "pt")
        except SafetensorError:
            return  # The trainer names the damage.
        stored = {name: saved.get_slice(name).get_shape() for name in saved.keys()}  # noqa: SIM118
        shared = stored.keys() & shapes.keys()
        if not shared or any(stored[name] != shapes[name] for name in shared):
            raise GaudiError(
                f"{checkpoint} holds another model's weights. Pass its --model and --lora_rank."
            )
