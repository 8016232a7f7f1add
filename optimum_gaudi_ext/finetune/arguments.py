"""The defaults of `gaudi-ext train` that depend on the device or the data."""

import argparse
import dataclasses
import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from accelerate.utils.deepspeed import HfDeepSpeedConfig

from optimum_gaudi_ext.finetune.checks import as_flag_errors
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.mode import explained, mode_flags
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.device import decide_device
from optimum_gaudi_ext.planning.inputs import Host, Mode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import plan_to_data
from optimum_gaudi_ext.runtime.host import read_host
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.options import read_options

_BATCH_TOKENS = 4096


def training_arguments(
    flags: argparse.Namespace,
    given: Collection[str],
    dtype: str | None,
    mode: Decision[Mode] | None = None,
    arguments_class: type[GaudiTrainingArguments] = GaudiTrainingArguments,
) -> GaudiTrainingArguments:
    """In bf16 on the HPU, unless the flags or `dtype` say otherwise. `mode` overrules the flags."""
    device = planned_device(flags, read_host())
    chosen = mode if device == "hpu" else None
    values = vars(flags) | mode_flags(chosen) | precision_flags(flags, given, dtype, device)
    names = (field.name for field in dataclasses.fields(arguments_class) if field.init)
    try:
        with as_flag_errors():
            arguments = arguments_class(**{name: values[name] for name in names})
        if device != "hpu" or arguments.gaudi_plan.device == "hpu":
            arguments._gaudi_plan = plan_to_data(explained(arguments.gaudi_plan, chosen))
            return arguments
    except GaudiError:
        if device != "hpu" or read_host().cards != 0:
            raise
    # Only the loaded SDK can count its cards, and it found none.
    return training_arguments(flags, given, dtype, mode, arguments_class)


def planned_device(flags: argparse.Namespace, host: Host) -> str:
    with as_flag_errors():
        return decide_device(read_options(flags), host).value


def precision_flags(
    flags: argparse.Namespace, given: Collection[str], dtype: str | None, device: str
) -> dict[str, Any]:
    if flags.dtype == "bf16" and refuses_bf16(flags, given):
        raise GaudiError("--dtype bf16 contradicts the other settings of precision. Drop one.")
    if flags.dtype == "fp32" and flags.pure_bf16:
        raise GaudiError("--dtype fp32 and --pure_bf16 exclude each other. Drop one of the two.")
    if dtype == "fp32" or refuses_bf16(flags, given):
        return {}
    if dtype == "bf16" and device == "cpu":  # Transformers allows it only if the CPU is asked for.
        return {"bf16": True, "use_cpu": True}
    return {"bf16": flags.bf16 or dtype == "bf16" or device == "hpu"}


def refuses_bf16(flags: argparse.Namespace, given: Collection[str]) -> bool:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
    if flags.fp16 or launched or ("bf16" in given and not (flags.bf16 or flags.pure_bf16)):
        return True
    with suppress(OSError, ValueError, AttributeError):  # The arguments say what is wrong with it.
        value = HfDeepSpeedConfig(flags.deepspeed or {}).get_value
        return value("fp16.enabled") is True or value("bf16.enabled") is False
    return False


def frozen_dtype(job: Job, arguments: GaudiTrainingArguments) -> str:
    in_bf16 = arguments.pure_bf16 or (arguments.bf16 and arguments.device.type == "hpu")
    return job.dtype or ("bf16" if in_bf16 else "fp32")


def loading_dtype(job: Job, arguments: GaudiTrainingArguments) -> str:
    """Weights that train stay in fp32, since bf16 would round an fp32 checkpoint for good."""
    is_cast = arguments.pure_bf16 or arguments.deepspeed
    return frozen_dtype(job, arguments) if job.lora or is_cast else "fp32"


def fit_batches(job: Job, arguments: GaudiTrainingArguments, length: int) -> None:
    """Fewer rows if they are long. DeepSpeed has fixed its batch before the data is read."""
    rows = max(_BATCH_TOKENS // length, 1)
    if not {"max_length", "per_device_train_batch_size", "deepspeed"} & {*job.given}:
        arguments.per_device_train_batch_size = min(arguments.per_device_train_batch_size, rows)
    if "per_device_eval_batch_size" not in job.given:
        most = max(rows, arguments.per_device_train_batch_size)
        arguments.per_device_eval_batch_size = min(arguments.per_device_eval_batch_size, most)
