"""From a job to its training arguments, with the defaults that suit the device and the data."""

import copy
import importlib.util
import os
from contextlib import suppress
from typing import Any

from accelerate.utils.deepspeed import HfDeepSpeedConfig

from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.job import Dtype, Job
from optimum_gaudi_ext.finetune.mode import History, choose_mode, explained, mode_flags
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.device import decide_device
from optimum_gaudi_ext.planning.inputs import Host, Mode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import plan_to_data
from optimum_gaudi_ext.runtime.host import read_host
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.options import read_options

TRAINING_DEFAULTS: dict[str, Any] = {
    "num_train_epochs": 1.0,
    "logging_steps": 10,
    "per_device_train_batch_size": 4,
    "save_total_limit": 1,
    "keep_global_batch": True,
    "do_train": True,
    "do_eval": True,
    **({"report_to": "tensorboard"} if importlib.util.find_spec("tensorboard") else {}),
}
_BATCH_TOKENS = 4096


class _Request(GaudiTrainingArguments):
    def __post_init__(self) -> None:
        """The real one loads the SDK and takes a card."""


def requested(job: Job) -> GaudiTrainingArguments:
    """Each field as the job asks for it. Nothing is checked, decided or set up."""
    with as_flag_errors():
        return _Request(**TRAINING_DEFAULTS | {**job.training})


def training_arguments(
    job: Job,
    history: History | None = None,
    dtype: Dtype | None = None,
    arguments_class: type[GaudiTrainingArguments] = GaudiTrainingArguments,
) -> GaudiTrainingArguments:
    """Loads the SDK and takes a card. `history` and `dtype` are those of a run that is resumed."""
    values, device, mode = planned_fields(job, read_host(), history, dtype)
    try:
        with as_flag_errors():
            arguments = arguments_class(**values)
        if device != "hpu" or arguments.gaudi_plan.device == "hpu":
            arguments._gaudi_plan = plan_to_data(explained(arguments.gaudi_plan, mode))
            return arguments
    except GaudiError:
        if device != "hpu" or read_host().cards != 0:
            raise
    # Only the loaded SDK can count its cards, and it found none.
    return training_arguments(job, history, dtype, arguments_class)


def planned_fields(
    job: Job, host: Host, history: History | None = None, dtype: Dtype | None = None
) -> tuple[dict[str, Any], str, Decision[Mode] | None]:
    """The values to build the arguments from, the device, and the mode if we have chosen one."""
    request = requested(job)
    with as_flag_errors():
        device = decide_device(read_options(request), host).value
    mode = choose_mode(request, job.training, host, history) if device == "hpu" else None
    chosen = copy.deepcopy({**job.training})  # The arguments edit the dicts that they are given.
    precision = _precision_flags(job, job.dtype or dtype, device)
    return TRAINING_DEFAULTS | chosen | mode_flags(mode) | precision, device, mode


def _precision_flags(job: Job, dtype: Dtype | None, device: str) -> dict[str, Any]:
    """bf16 on the HPU, unless the job says otherwise."""
    if job.dtype == "bf16" and refuses_bf16(job):
        raise GaudiError("--dtype bf16 contradicts the other settings of precision. Drop one.")
    if job.dtype == "fp32" and job.training.get("pure_bf16"):
        raise GaudiError("--dtype fp32 and --pure_bf16 exclude each other. Drop one of the two.")
    if dtype == "fp32" or refuses_bf16(job):
        return {}
    if dtype == "bf16" and device == "cpu":  # Transformers allows it only if the CPU is asked for.
        return {"bf16": True, "use_cpu": True}
    return {"bf16": job.training.get("bf16") or dtype == "bf16" or device == "hpu"}


def refuses_bf16(job: Job) -> bool:
    request, launched = requested(job), os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
    is_off = "bf16" in job.training and not (request.bf16 or request.pure_bf16)
    if request.fp16 or launched or is_off:
        return True
    with suppress(OSError, ValueError, AttributeError):  # The arguments say what is wrong with it.
        value = HfDeepSpeedConfig(request.deepspeed or {}).get_value
        return value("fp16.enabled") is True or value("bf16.enabled") is False
    return False


def frozen_dtype(job: Job, arguments: GaudiTrainingArguments) -> Dtype:
    in_bf16 = arguments.pure_bf16 or (arguments.bf16 and arguments.device.type == "hpu")
    return job.dtype or ("bf16" if in_bf16 else "fp32")


def loading_dtype(job: Job, arguments: GaudiTrainingArguments) -> Dtype:
    """Weights that train stay in fp32, since bf16 would round an fp32 checkpoint for good."""
    is_cast = arguments.pure_bf16 or arguments.deepspeed
    return frozen_dtype(job, arguments) if job.lora or is_cast else "fp32"


def fit_batches(job: Job, arguments: GaudiTrainingArguments, length: int) -> None:
    """Fewer rows if they are long. DeepSpeed has fixed its batch before the data is read."""
    rows = max(_BATCH_TOKENS // length, 1)
    if not {"max_length", "per_device_train_batch_size", "deepspeed"} & {*job.flags}:
        arguments.per_device_train_batch_size = min(arguments.per_device_train_batch_size, rows)
    if "per_device_eval_batch_size" not in job.training:
        most = max(rows, arguments.per_device_train_batch_size)
        arguments.per_device_eval_batch_size = min(arguments.per_device_eval_batch_size, most)
