"""The flags that Transformers 5 removed, and what each one means today."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any

from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.flags.defaults import Defaults
from optimum_gaudi_ext.training.flags.fields import flag

Translation = Callable[[Any, Any], dict[str, Any]]


@dataclass(frozen=True)
class Removed:
    """`translate` maps (arguments, value) to the successors' values; `variable` takes it as is."""

    type: Any
    default: Any
    help: str
    translate: Translation | None = None
    variable: str | None = None
    ignored: bool = False
    refused: bool = False
    renamed: bool = False


def _renamed(kind: Any, default: Any, successor: str, meaning: Any = None) -> Removed:
    text = f"Old name of --{successor}{f' {meaning}' if meaning else ''}."
    return Removed(
        kind, default, text, lambda _, value: {successor: meaning or value}, renamed=True
    )


def _warmup(arguments: Any, ratio: float) -> dict[str, Any]:
    if not 0 <= ratio <= 1:
        raise GaudiError(f"--warmup_ratio must be between 0 and 1, not {ratio}.")
    if arguments.warmup_steps > 0:  # It won in Transformers 4 too.
        return {}
    return {"warmup_steps": min(ratio, math.nextafter(1, 0))}  # Exactly 1 would mean one step.


def _metric_inputs(arguments: Any, _: bool) -> dict[str, Any]:
    return {"include_for_metrics": list(dict.fromkeys([*arguments.include_for_metrics, "inputs"]))}


def _token_rate(arguments: Any, _: bool) -> dict[str, Any]:
    counting = arguments.include_num_input_tokens_seen not in (False, "no")
    return {} if counting else {"include_num_input_tokens_seen": "all"}


def _tpu_debug(arguments: Any, _: bool) -> dict[str, Any]:
    if isinstance(arguments.debug, list) and "tpu_metrics_debug" in arguments.debug:
        return {}
    options = arguments.debug.split() if isinstance(arguments.debug, str) else arguments.debug
    return {"debug": " ".join([*(options or ()), "tpu_metrics_debug"])}


def _hub_name(arguments: Any, _: str) -> dict[str, Any]:
    model = arguments.push_to_hub_model_id or Path(arguments.output_dir or "trainer_output").name
    return {"hub_model_id": "/".join(filter(None, [arguments.push_to_hub_organization, model]))}


def _fsdp_config(arguments: Any, **settings: Any) -> dict[str, Any]:
    if not arguments.fsdp:
        raise GaudiError(
            "--fsdp_min_num_params and --fsdp_transformer_layer_cls_to_wrap need --fsdp."
        )
    if arguments.fsdp_min_num_params and arguments.fsdp_transformer_layer_cls_to_wrap:
        raise GaudiError(
            "Give --fsdp_min_num_params or --fsdp_transformer_layer_cls_to_wrap, not both."
        )
    config = arguments.fsdp_config or {}
    if isinstance(config, str):
        config = json.loads(config if config.startswith("{") else Path(config).read_bytes())
    return {"fsdp_config": {key.removeprefix("fsdp_"): config[key] for key in config} | settings}


def _wrap_by_size(arguments: Any, size: int) -> dict[str, Any]:
    return _fsdp_config(arguments, min_num_params=size, auto_wrap_policy="SIZE_BASED_WRAP")


def _wrap_by_class(arguments: Any, name: str) -> dict[str, Any]:
    key = "transformer_layer_cls_to_wrap"
    listed = _fsdp_config(arguments)["fsdp_config"].get(key) or []
    names = [listed, name] if isinstance(listed, str) else [*listed, name]
    return _fsdp_config(arguments, **{key: list(dict.fromkeys(names))})


REMOVED = {
    "overwrite_output_dir": Removed(bool, False, "Lets a script reuse a non-empty output folder."),
    "warmup_ratio": Removed(
        float, 0.0, "Sets --warmup_steps to this fraction, if it is unset.", _warmup
    ),
    "logging_dir": Removed(
        str | None, None, "TensorBoard's folder.", variable="TENSORBOARD_LOGGING_DIR"
    ),
    "ray_scope": Removed(str | None, "last", "How Ray ranks trials.", variable="RAY_SCOPE"),
    "evaluation_strategy": _renamed(str | None, None, "eval_strategy"),
    "group_by_length": _renamed(bool, False, "train_sampling_strategy", "group_by_length"),
    "no_cuda": _renamed(bool, False, "use_cpu"),
    "adafactor": _renamed(bool, False, "optim", "adafactor"),
    "per_gpu_train_batch_size": _renamed(int | None, None, "per_device_train_batch_size"),
    "per_gpu_eval_batch_size": _renamed(int | None, None, "per_device_eval_batch_size"),
    "torchdynamo": _renamed(str | None, None, "torch_compile_backend"),
    "fp16_backend": _renamed(str, "auto", "half_precision_backend"),
    "push_to_hub_token": _renamed(str | None, None, "hub_token"),
    "push_to_hub_model_id": Removed(str | None, None, "Name part of --hub_model_id.", _hub_name),
    "push_to_hub_organization": Removed(str | None, None, "Owner of --hub_model_id.", _hub_name),
    "include_inputs_for_metrics": Removed(
        bool, False, "Old form of --include_for_metrics inputs.", _metric_inputs
    ),
    "include_tokens_per_second": Removed(
        bool, False, "Old form of --include_num_input_tokens_seen.", _token_rate
    ),
    "tpu_metrics_debug": Removed(bool, False, "Old form of --debug tpu_metrics_debug.", _tpu_debug),
    "fsdp_min_num_params": Removed(int, 0, "Sets min_num_params in --fsdp_config.", _wrap_by_size),
    "fsdp_transformer_layer_cls_to_wrap": Removed(
        str | None, None, "Adds to transformer_layer_cls_to_wrap in --fsdp_config.", _wrap_by_class
    ),
    "save_safetensors": Removed(bool, True, "Weights are always safetensors.", ignored=True),
    "fp16_opt_level": Removed(str, "O1", "Apex is gone.", ignored=True),
    "jit_mode_eval": Removed(bool, False, "--torch_compile replaces tracing.", ignored=True),
    "use_ipex": Removed(bool, False, "IPEX support is gone.", ignored=True),
    "use_mps_device": Removed(bool, False, "Apple's GPU is found by itself.", ignored=True),
    "use_legacy_prediction_loop": Removed(bool, False, "That loop is gone.", ignored=True),
    "past_index": Removed(int, -1, "The trainer no longer feeds past states back.", refused=True),
    "tpu_num_cores": Removed(int | None, None, "The TPU launcher sets the cores.", refused=True),
    "mp_parameters": Removed(str, "", "SageMaker's own settings replace it.", refused=True),
}

_STOCK_FIELDS = {stock.name for stock in fields(TrainingArguments)}
_MISSING = {name: removed for name, removed in REMOVED.items() if name not in _STOCK_FIELDS}
# Transformers 4 translates these itself, but only after the plan needs them.
_READ_BY_THE_PLAN = ("no_cuda", "adafactor", "torchdynamo", "fp16_backend")

RemovedFields: Any = make_dataclass(
    "RemovedFields",
    [(name, old.type, flag(old.default, old.help)) for name, old in _MISSING.items()],
    namespace={"__module__": __name__},
    repr=False,
)


def translate_removed_flags(arguments: Any, defaults: Defaults) -> list[str]:
    """Fill in the successors. Returns a notice for each flag that has none."""
    notices = []
    for name, removed in REMOVED.items():
        value = getattr(arguments, name)
        unset = (None, removed.default, f"<{name.upper()}>")  # The last is how to_dict() masks.
        if value in unset or name not in (*_MISSING, *_READ_BY_THE_PLAN):
            continue
        if removed.refused:
            raise GaudiError(f"Transformers 5 removed --{name}. {removed.help} Drop the flag.")
        if removed.ignored:
            notices.append(f"--{name} has no effect on Transformers 5. {removed.help} Drop it.")
        if removed.translate:
            successors = removed.translate(arguments, value)
            if successors.keys() & defaults.changed:  # A copy that sets the successor itself.
                setattr(arguments, name, removed.default)
                continue
            if removed.renamed:
                _refuse_disagreement(arguments, name, successors)
            defaults.fill(successors)
    if arguments.half_precision_backend == "apex" and "fp16_opt_level" in _MISSING:
        raise GaudiError("Transformers 5 removed Apex. Drop --half_precision_backend apex.")
    return notices


def _refuse_disagreement(arguments: Any, name: str, successors: dict[str, Any]) -> None:
    for successor, value in successors.items():
        if getattr(arguments, successor, value) not in (
            value,
            getattr(type(arguments), successor, None),
        ):
            raise GaudiError(
                f"--{name} is an old form of --{successor}, and they disagree. Drop one."
            )


def removed_flag_variables(arguments: Any) -> dict[str, str]:
    return {
        removed.variable: str(value)
        for name, removed in REMOVED.items()
        if removed.variable and (value := getattr(arguments, name)) not in (None, removed.default)
    }
