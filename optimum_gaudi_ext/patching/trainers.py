"""A program's own trainer, with our class for the stock one that it is built on."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers.training_args import OptimizerNames, TrainingArguments

from optimum_gaudi_ext.patching import arguments, early_load, flags, gpu_settings, models
from optimum_gaudi_ext.patching.adoption import adopt
from optimum_gaudi_ext.training.constructor import stock_arguments_class
from optimum_gaudi_ext.training.trainer import GaudiTrainerMixin


def take_over(
    trainer: Any, stock: Callable[..., None], positional: Any, keywords: Any, our_class: str
) -> bool:
    if isinstance(trainer, GaudiTrainerMixin):
        return False
    call = inspect.signature(stock).bind(trainer, *positional, **keywords)
    given = call.arguments.get("args")
    if isinstance(given, TrainingArguments):
        arguments.take_over(given)  # They may have come from a pickle.
        if not isinstance(given, arguments.Adopted):
            return False
    elif given is not None or not (flags.given() or early_load.has_a_card()):
        return False

    ours = pkgutil.resolve_name(our_class)
    wanted = stock_arguments_class(ours.gaudi_traits.arguments_class)
    if given is None:
        call.arguments["args"] = wanted(_default_folder(trainer, call.arguments.get("model")))
    elif not isinstance(given, wanted):  # TRL's SFTTrainer takes plain arguments too.
        values = {field.name: getattr(given, field.name) for field in fields(given) if field.init}
        call.arguments["args"] = wanted(**values)
    if (args := call.arguments["args"]).gaudi_plan.device == "hpu":  # Programs also assign them.
        gpu_settings.replace_in(args)
        models.replace_attention_in(*call.args, *call.kwargs.values())
        if type(args.optim) is str:
            chosen = gpu_settings.optimizer_for(args.optim, None)
            args.optim = chosen or OptimizerNames.ADAMW_TORCH
    adopt(trainer, ours)
    ours.__init__(*call.args, **call.kwargs)
    return True


def _default_folder(trainer: Any, model: Any) -> str:
    """As Transformers and TRL name it."""
    if not hasattr(trainer, "_name"):
        return "tmp_trainer"
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    return f"{name.rpartition('/')[2]}-{trainer._name}"
