"""What is checked of a job before any work, so that a mistake costs one message."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch.utils.data import DataLoader
from transformers import Trainer, get_scheduler
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.training_args import ParallelMode

from optimum_gaudi_ext.finetune.data.rows import Rows
from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.job import Job, Lora
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.model.stored_weights import places_in
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.speed import SpeedFlags
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.planner import TrainerPlanner


def check_flags(arguments: GaudiTrainingArguments) -> None:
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
    if arguments.use_liger_kernel and not importlib.util.find_spec("liger_kernel"):
        raise GaudiError("--use_liger_kernel needs the liger-kernel package. Drop the flag.")


def check_launch(arguments: GaudiTrainingArguments) -> None:
    if arguments.fsdp and arguments.parallel_mode is not ParallelMode.DISTRIBUTED:
        raise GaudiError(
            "--fsdp needs a launcher, even on one card. Start the job with `gaudi-ext run "
            "--cards N train`."
        )


def check_lora(arguments: GaudiTrainingArguments, lora: Lora) -> None:
    zero = getattr(arguments.deepspeed_plugin, "deepspeed_config", {}).get("zero_optimization", {})
    if lora.in_4bit:
        check_4bit(arguments.gaudi_plan.mode, bool(arguments.fsdp) or zero.get("stage") == 3)
        if not importlib.util.find_spec("bitsandbytes"):
            raise GaudiError("--load_in_4bit needs the qlora extra: pip install bitsandbytes.")
    fsdp = getattr(arguments, "fsdp_plugin_args", None)
    if fsdp and int(fsdp.get("fsdp_version", 1)) == 1 and arguments.world_size == 1:
        raise GaudiError(
            "On one card, FSDP 1 can't save a model with frozen weights, as LoRA's is. Use two "
            "cards or more, or start a new run with version 2 in --fsdp_config."
        )
    if lora.merge and arguments.push_to_hub and arguments.hub_strategy != "end":
        raise GaudiError(
            "--merge publishes the merged model alone, at the end. Drop --hub_strategy."
        )
    gathers = (value for key, value in zero.items() if key.endswith("weights_on_model_save"))
    if lora.merge and zero.get("stage") == 3 and not all(gathers):
        raise GaudiError(
            "--merge needs a whole adapter, and the engine's config has it saved in shards. Take "
            "stage3_gather_16bit_weights_on_model_save out of that config."
        )


def check_4bit(mode: str, is_sharded: bool) -> None:
    if mode == "lazy":
        raise GaudiError(
            "Intel supports --load_in_4bit in eager and compile mode, not in lazy mode. Pass "
            "--use_lazy_mode False, or --torch_compile."
        )
    if is_sharded:
        raise GaudiError("FSDP and ZeRO-3 can't shard the weights of --load_in_4bit. Drop one.")


def check_skeleton(
    model: Any, base: LanguageModel, job: Job, arguments: GaudiTrainingArguments
) -> None:
    """Try on a model with no weights what the trainer would do only once they are loaded."""
    if base.is_quantized and job.lora and (job.lora.merge or job.lora.in_4bit):
        raise GaudiError(
            f"--model {job.model} is quantized already. For --merge or --load_in_4bit, name the "
            "model that it was made from."
        )
    sharded = arguments.fsdp or is_deepspeed_zero3_enabled()
    if base.has_adapter and (sharded or (job.lora and (job.lora.in_4bit or not job.lora.merge))):
        raise GaudiError(
            f"--model {job.model} holds both weights and an adapter, so the run starts from their "
            "sum. That goes only with a full fine-tune or --merge, and not with FSDP, ZeRO-3 or "
            "--load_in_4bit. Merge the two first, or move the adapter's files away."
        )
    with as_flag_errors("The optimizer's flags: "):
        Trainer.get_optimizer_cls_and_kwargs(arguments, model)
        betas = (arguments.adam_beta1, arguments.adam_beta2)
        optimizer = torch.optim.AdamW(
            [torch.zeros(1)], arguments.learning_rate, betas, arguments.adam_epsilon
        )
    with as_flag_errors("--lr_scheduler_type and --lr_scheduler_kwargs: "):
        settings: Any = arguments.lr_scheduler_kwargs
        get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 10**9, settings)
    with as_flag_errors("--report_to: "):
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()
    if arguments.gaudi_strict:  # Otherwise these are warnings, which the trainer gives.
        planner = TrainerPlanner(arguments, None, own_optimizer=False)
        plan = planner.prepare(model, arguments, planner.plan(arguments, planner.config))
        planner.speed_flags(SpeedFlags.of(arguments), arguments, plan, model, generates=False)


def check_loader(arguments: GaudiTrainingArguments, rows: Rows) -> None:

    names = ("num_workers", "prefetch_factor", "persistent_workers")
    with as_flag_errors("The data loader's flags: "):
        DataLoader(rows, **{name: getattr(arguments, f"dataloader_{name}") for name in names})
    ranks = arguments.world_size // arguments.context_parallel_size
    if arguments.dataloader_drop_last and len(rows) < arguments.per_device_train_batch_size * ranks:
        raise GaudiError(
            "--dataloader_drop_last leaves no batch. Lower the batch size, or add text."
        )


def check_checkpoint_fits(checkpoint: Path, model: Any, renamed: Callable[[str], str]) -> None:
    """The trainer would skip the weights that it has no place for."""
    weights = model.state_dict().items()  # PEFT saves them without its adapter's name.
    shapes = {name.replace(".default.", "."): list(weight.shape) for name, weight in weights}
    stored: dict[str, list[int]] = {}
    for file in checkpoint.glob("*.safetensors"):
        try:
            saved: Any = safe_open(file, "pt")
        except SafetensorError:
            return  # The trainer names the damage.
        stored |= {renamed(n): saved.get_slice(n).get_shape() for n in saved.keys()}  # noqa: SIM118
    if not hasattr(model, "peft_config"):
        places = places_in(model, stored)
        stored = {own: stored[name] for name, (own, fused) in places.items() if not fused} or stored
    shared = stored.keys() & shapes.keys()
    adapters = (sum(".lora_" in name for name in names) for names in (stored, shapes))
    if stored and (
        not shared or any(stored[n] != shapes[n] for n in shared) or len({*adapters}) > 1
    ):
        raise GaudiError(
            f"{checkpoint} holds another model's weights. Pass its --model, and --lora_rank only "
            "if it is an adapter."
        )
