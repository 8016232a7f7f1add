"""`GaudiTrainingArguments` and `GaudiSeq2SeqTrainingArguments`.

Saved `training_args.bin` files name these classes by this module's path, so they stay here.
"""

import copy
import logging
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import torch
from transformers.training_args import TrainingArguments
from transformers.training_args_seq2seq import Seq2SeqTrainingArguments

from optimum_gaudi_ext.integrations import optimum_habana
from optimum_gaudi_ext.integrations.deepspeed import await_gathers_on_the_cpu
from optimum_gaudi_ext.modeling.versions import TRANSFORMERS_RELEASE
from optimum_gaudi_ext.parallel.groups import ensure_groups
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.plan import Plan, plan_from_data, plan_to_data
from optimum_gaudi_ext.planning.secrets import without_secrets
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.runtime import environment, launcher, switches
from optimum_gaudi_ext.training import upstream
from optimum_gaudi_ext.training.flags.defaults import Defaults
from optimum_gaudi_ext.training.flags.fields import GaudiFields, check_values
from optimum_gaudi_ext.training.flags.isolation import isolated, keeping_configured_state_flag
from optimum_gaudi_ext.training.flags.options import flag_variables, planned_values, read_options
from optimum_gaudi_ext.training.flags.removed import RemovedFields, translate_removed_flags
from optimum_gaudi_ext.training.flags.servers import refuse_vllm
from optimum_gaudi_ext.training.flags.startup import load_sdk, make_and_apply_plan

if TYPE_CHECKING:
    _StockArguments = TrainingArguments
else:
    _StockArguments = object  # A real base would bring its fields, over those of TRL's classes.


def _is_not_about_gpus(record: logging.LogRecord) -> bool:
    """The parent tells whoever compiles that it needs an Ampere GPU."""
    return not str(record.msg).startswith("The speedups for torchdynamo")


def _keep_other_bases_defaults(cls: type) -> None:
    """`@dataclass` takes each field from the first base that has it, if only by inheritance."""
    stock, seen = TrainingArguments.__dataclass_fields__, dict[str, list[Any]]()
    for base in cls.__bases__:
        for name, field in getattr(base, "__dataclass_fields__", {}).items():
            seen.setdefault(name, []).append(field)
    for name, (first, *others) in seen.items():
        changed = [field for field in others if field is not stock.get(name)]
        if changed and first is stock.get(name) and name not in vars(cls):
            cls.__annotations__ = {name: changed[0].type, **cls.__annotations__}
            setattr(cls, name, copy.copy(changed[0]))


@dataclass
class GaudiArgumentsMixin(GaudiFields, RemovedFields, _StockArguments):  # type: ignore[misc]
    """List this first, before a Transformers arguments class."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """`@dataclass` gives a class with no repr of its own one that prints the secrets."""
        super().__init_subclass__(**keywords)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]
        if "__dataclass_fields__" not in vars(cls):
            _keep_other_bases_defaults(cls)

    def __post_init__(self) -> None:
        upstream.require(upstream.OF_ARGUMENTS)
        environment.hold({})  # Takes back what earlier arguments set.
        if self.bf16 is None and type(self).bf16 is None:  # TRL's default, too late for the plan.
            self.bf16 = not self.fp16
        defaults = Defaults(self)
        notices = translate_removed_flags(self, defaults)
        check_values(self)
        options = read_options(self)
        chosen_optimizer = options.chosen_optimizer
        if optimum_habana.is_available():  # In its trainer, the Gaudi config beats --optim.
            options = replace(options, chosen_optimizer=None)
        # The parent looks for the HPU before it reaches `_setup_devices`, so the SDK loads here.
        plan, config = make_and_apply_plan(options, self.gaudi_strict, notices)
        if plan.device == "hpu":
            refuse_vllm(self)
        # Kept as plain data, so that a saved object depends on none of our other classes.
        self._gaudi_plan = plan_to_data(plan)
        self._gaudi_config = config and config.to_dict()
        defaults.fill(planned_values(self, options, plan))
        adapted = self._adapt_to_optimum_habana(defaults, chosen_optimizer)
        if plan.device == "hpu":
            logging.getLogger(TrainingArguments.__module__).addFilter(_is_not_about_gpus)

        with isolated(self):
            super().__post_init__()  # type: ignore[no-untyped-call]
            if adapted:
                optimum_habana.prepare_engines(self)
        environment.hold(flag_variables(self) | (optimum_habana.variables(self) if adapted else {}))
        defaults.record()
        await_gathers_on_the_cpu(self.deepspeed_plugin, self.device)  # Before a model is loaded.
        if self.attn_implementation == FUSED_ATTENTION and TRANSFORMERS_RELEASE >= (5,):
            from optimum_gaudi_ext.modeling import attention

            attention.register()  # Scripts hand this name to `from_pretrained`.

    def _adapt_to_optimum_habana(self, defaults: Defaults, chosen_optimizer: str | None) -> bool:
        """Put its models in place of Transformers' own, if it is there. Returns whether it was."""
        plan = self.gaudi_plan
        if plan.device != "hpu" or not optimum_habana.is_available():
            return False
        if failure := optimum_habana.import_failure():
            report([failure], self.gaudi_strict)
            return False
        report(optimum_habana.check_flags(self, plan, chosen_optimizer), self.gaudi_strict)
        optimum_habana.adapt_models()
        defaults.fill(optimum_habana.field_values(self, plan))
        return True

    @property
    def gaudi_plan(self) -> Plan:
        """Each decision about this run. `str()` gives a table with the reasons."""
        return plan_from_data(self._gaudi_plan)

    @cached_property
    def _setup_devices(self) -> torch.device:
        load_sdk(self.gaudi_plan)
        self._set_torch_switches()
        device = self._build_partial_state()
        ensure_groups(
            self.context_parallel_size,
            self.world_size,
            launcher.local_size(),
            self.ddp_timeout_delta,
        )
        return device

    def _set_torch_switches(self) -> None:
        if self.sdp_on_bf16:
            switches.allow_bf16_attention_reduction()
        dynamo_flags = {name: getattr(self, name) for name in switches.DYNAMO_FLAGS}
        report(switches.set_dynamo_flags(dynamo_flags), self.gaudi_strict)

    def _build_partial_state(self) -> torch.device:
        launcher.meet_on_this_machine()
        with (
            environment.restored("ACCELERATE_USE_DEEPSPEED"),
            keeping_configured_state_flag(self.accelerator_config),
        ):
            device: torch.device = super()._setup_devices
        planned, found = self.gaudi_plan.device, getattr(self.distributed_state, "device", device)
        if (planned == "hpu") != (found.type == "hpu"):
            raise GaudiError(
                f"These arguments ask for {planned}, but Accelerate's state is on {found}. Make "
                "the state that use_configured_state reuses, or ACCELERATE_TORCH_DEVICE, agree "
                "with --use_habana and --use_cpu."
            )
        launcher.require_one_job(self.world_size, "--use_cpu")
        return device

    def set_optimizer(self, *positional: Any, **keywords: Any) -> Any:
        if positional or "name" in keywords:  # A choice, even if it is the name that we filled in.
            filled = self.gaudi_filled_fields or {}
            self.gaudi_filled_fields = {name: filled[name] for name in filled if name != "optim"}
        return super().set_optimizer(*positional, **keywords)

    def to_dict(self) -> dict[str, Any]:
        """Loggers upload this. The parent masks only the names that end in `_token`."""
        values: dict[str, Any] = super().to_dict()  # type: ignore[no-untyped-call]
        values |= without_secrets({k: v for k, v in values.items() if not k.endswith("_token")})
        values["gaudi_filled_fields"] = {
            name: [value.value if isinstance(value, Enum) else value for value in pair]
            for name, pair in (self.gaudi_filled_fields or {}).items()
        }
        return values

    def __str__(self) -> str:
        return TrainingArguments.__str__(without_secrets(self))  # type: ignore[no-any-return]

    __repr__ = __str__

    def __getstate__(self) -> dict[str, Any]:
        """Trainers pickle this into `training_args.bin`, and publish that with the model."""
        for_a_child_process = get_spawning_popen() is not None
        return dict(vars(self) if for_a_child_process else without_secrets(vars(self), None))

    def __copy__(self) -> Any:
        """Copies keep the secrets, which they would lose through `__getstate__`."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__dict__.update(copy.deepcopy(vars(self), memo))
        return duplicate


@dataclass
class GaudiTrainingArguments(GaudiArgumentsMixin, TrainingArguments):
    """`transformers.TrainingArguments`, plus the Gaudi flags and those that version 5 removed.

    Building one picks the device and the mode, and loads the Gaudi SDK in that mode.
    """


@dataclass
class GaudiSeq2SeqTrainingArguments(GaudiTrainingArguments, Seq2SeqTrainingArguments):
    """The same, for `transformers.Seq2SeqTrainingArguments`."""
