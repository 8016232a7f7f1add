"""Around a trainer's constructor: optimum-habana's call forms, and what TRL's do off a Gaudi."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers.generation.configuration_utils import GenerationConfig
from transformers.modeling_utils import PreTrainedModel
from transformers.training_args import TrainingArguments

from optimum_gaudi_ext.modeling.backbone import backbone_compiled
from optimum_gaudi_ext.modeling.generation import note_only_tokens_are_read
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.training.arguments import GaudiArgumentsMixin, GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.servers import refuse_vllm


class ParentCall(NamedTuple):
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    named: dict[str, Any]  # Each value whose name is known. `args` is always among them.


def bind_arguments(
    trainer_name: str,
    arguments_class: type[Any],
    signature: inspect.Signature,
    positional: tuple[Any, ...],
    keywords: dict[str, Any],
    config: GaudiConfig | None,
) -> tuple[ParentCall, GaudiConfig | None]:
    """The call for the parent class, whose `args` are ours, and the Gaudi config."""
    names = [p.name for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL]
    # optimum-habana's order is `model, gaudi_config, args`; the stock one is `model, args`.
    if len(positional) > 1:
        model, second, *rest = positional
        arguments_follow = "args" in keywords or (rest and isinstance(rest[0], TrainingArguments))
        if isinstance(second, GaudiConfig) or (arguments_follow and names[1:2] == ["args"]):
            if second is not None and config is not None:
                raise TypeError("gaudi_config was given twice, by position and by keyword.")
            positional, config = (model, *rest), second or config
    if "tokenizer" in keywords and "tokenizer" not in names and "processing_class" not in keywords:
        keywords["processing_class"] = keywords.pop("tokenizer")  # Its name until 5.0.

    call = signature.bind(*positional, **keywords)
    named = {**{name: call.arguments[name] for name in names if name in call.arguments}, **keywords}
    # A constructor may pass them on without naming them.
    found = (v for v in (*positional, *keywords.values()) if isinstance(v, TrainingArguments))
    given = named["args"] = named.get("args") or next(found, None)
    if given is None:
        named["args"] = arguments_class(output_dir="tmp_trainer")
        if "args" in names:
            call.arguments["args"] = named["args"]
        else:
            call = signature.bind(*positional, **{**keywords, "args": named["args"]})
    elif not (
        isinstance(given, GaudiArgumentsMixin)
        and isinstance(given, stock_arguments_class(arguments_class))
    ):
        raise GaudiError(
            f"{trainer_name} needs {arguments_class.__name__}, which choose the device and the "
            f"mode, but got {type(given).__name__}. The flags are the same. For another "
            "library's arguments, make a dataclass that lists GaudiArgumentsMixin before them."
        )
    return ParentCall(call.args, call.kwargs, named), config


def stock_arguments_class(arguments_class: type[Any]) -> type[Any]:
    """The class that it adds the Gaudi flags to, such as `SFTConfig`."""
    if issubclass(arguments_class, GaudiTrainingArguments):
        return TrainingArguments
    bases = (one for one in arguments_class.__mro__ if not issubclass(one, GaudiArgumentsMixin))
    return next(one for one in bases if issubclass(one, TrainingArguments))


def fit_trls_settings(args: Any) -> None:
    """Before the constructor reads them. A script may have assigned some."""
    if args.gaudi_plan.device != "hpu":
        return
    refuse_vllm(args)
    if getattr(args, "use_transformers_continuous_batching", False):
        notice = (
            "--use_transformers_continuous_batching is not used: on a Gaudi, completions are "
            "generated in fixed buffers. Drop the flag."
        )
        report([notice], args.gaudi_strict)
        args.use_transformers_continuous_batching = False


def let_trls_head_compile(args: Any) -> None:
    """It writes to slices of a buffer, which dynamo refuses and the tracer below it takes."""
    head = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    # Under ZeRO-3 its backward pass gathers the weight, which no graph can do.
    if head and getattr(args.deepspeed_plugin, "zero_stage", None) != 3:
        torch.compiler.allow_in_graph(head)


def backbone_pass(trainer: Any, run: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    """Around the method by which TRL's DistillationTrainer passes by the compiled model."""
    model = positional[0] if positional else named.get("unwrapped_model")
    with backbone_compiled(model, trainer.gaudi_plan, trainer.accelerator.state.dynamo_plugin):
        return run(*positional, **named)


def fit_trls_generation(trainer: Any) -> None:
    """Its distillers ask `generate()` for a dict of results, and read only the tokens."""
    config = getattr(trainer, "generation_config", None)
    is_trls = any(one.__module__.startswith("trl.") for one in type(trainer).__mro__)
    if is_trls and isinstance(config, GenerationConfig):
        note_only_tokens_are_read(config)


@contextmanager
def models_loaded_on_the_cpu(plan: Plan) -> Iterator[None]:
    """TRL's trainers load models by name, with a device map and Hub kernels that refuse the HPU.

    Their `model_init_kwargs` are no hook for this: each has other rules for what these may hold.
    """
    stock = vars(PreTrainedModel)["from_pretrained"]

    @functools.wraps(stock.__func__)
    def from_pretrained(cls: type, *positional: Any, **keywords: Any) -> Any:
        if keywords.get("device_map") == "auto":
            keywords["device_map"] = None
        return stock.__func__(cls, *positional, **{"use_kernels": False, **keywords})

    if plan.device == "hpu":
        PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = stock  # type: ignore[method-assign]
