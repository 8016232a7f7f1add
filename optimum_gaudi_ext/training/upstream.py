"""Each name of another library that we rely on, and that its release notes need not mention.

If a release renamed a method that we override, ours would just never run. So a trainer checks this
list against what is installed, and the contract tests are made from it. TRL's part is in `trl/`.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.planning.messages import GaudiError

# By package: its name, and the newest release that the tests have passed on.
TESTED = {
    "transformers": ("Transformers", "5.27"),
    "accelerate": ("Accelerate", "1.16"),
    "peft": ("PEFT", "0.22"),
    "trl": ("TRL", "1.21"),
}


class By(Enum):
    """The moment by which a method must have been called, or an attribute set."""

    BUILT = "the end of the constructor"
    START = "the start of training"
    RESUME = "the start of a resumed run"
    STEP = "the first optimizer step"
    NEXT_STEP = "the second optimizer step"
    SAVE = "the first save"
    END = "the end of training"


@dataclass(frozen=True)
class Name:
    """Of a class or a module. With `set_on`, it is an attribute of that one of a run's objects."""

    owner: str  # As `pkgutil.resolve_name` takes it.
    name: str
    lost: str  # What would be, without it.
    by: By | None = None
    set_on: str | None = None
    is_minor: bool = False  # No result rests on it.
    callers: tuple[str, ...] = ()  # If a subclass has its own of one, that need not call it.
    with_deepspeed: bool = True  # Whether it is called under DeepSpeed too.

    @property
    def package(self) -> str:
        return self.owner.partition(":")[0].partition(".")[0]

    def __str__(self) -> str:
        return f"{self.owner.rpartition(':')[2]}.{self.name}"


def _trainers(name: str, lost: str, by: By | None = None, **rest: Any) -> Name:
    return Name("transformers.trainer:Trainer", name, lost, by, **rest)


_RENAMED = "loading weights that were saved under other names"
_SAVES, _RESUME, _LOSS = "whole saves", "an exact resume", "the right loss for a step"
_PREPARE = "_prepare_for_training"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_ACCELERATOR = "accelerate.accelerator:Accelerator"

OF_ARGUMENTS = (
    Name("transformers.training_args:TrainingArguments", "_setup_devices", "setting up the card"),
)
OF_TRAINERS = (
    # We override these.
    _trainers(
        "_build_accelerator_args",
        "the planned precision",
        By.BUILT,
        callers=("create_accelerator_and_postprocess",),
    ),
    _trainers("create_accelerator_and_postprocess", "preparing the model", By.BUILT),
    _trainers("_move_model_to_device", "tied weights in lazy mode"),
    _trainers("call_model_init", "preparing the model of a model_init"),
    _trainers("set_initial_training_values", _RESUME, By.START),
    _trainers("get_total_train_batch_size", "the count of rows in a step"),
    _trainers("_init_training_state", _RESUME, By.START),
    _trainers("_run_epoch", _RESUME, By.STEP),
    _trainers("get_batch_samples", "the position in the data", By.STEP),
    _trainers("_get_num_items_in_batch", _LOSS, By.STEP, callers=("get_batch_samples",)),
    _trainers("training_step", _LOSS, By.STEP),
    _trainers("compute_loss_context_manager", "HPU graphs and the chunked loss", is_minor=True),
    _trainers("_clip_grad_norm", "fused clipping", is_minor=True),
    _trainers("_get_grad_norm", "a log's norm after a callback's save", By.STEP, is_minor=True),
    _trainers("_maybe_log_save_evaluate", "stopping on NaN and SIGTERM", By.NEXT_STEP),
    _trainers("_evaluate", "an evaluation's own files in a checkpoint"),
    _trainers("_save_checkpoint", _SAVES, By.SAVE, callers=("_maybe_log_save_evaluate",)),
    _trainers("_save", "the names of a compiled model's saved weights"),
    _trainers("_save_optimizer_and_scheduler", "the names of a compiled model's saved weights"),
    _trainers("_push_from_checkpoint", "pushing only whole checkpoints"),
    _trainers(
        "_load_from_checkpoint", _RENAMED, By.RESUME, callers=(_PREPARE,), with_deepspeed=False
    ),
    _trainers("_load_best_model", _RENAMED),
    _trainers("_load_optimizer_and_scheduler", _RESUME, By.RESUME, callers=(_PREPARE,)),
    _trainers("_load_rng_state", _RESUME),
    _trainers("_finalize_training", "checking the best checkpoint", By.END),
    _trainers("_hp_search_setup", "a trial's values"),
    _trainers("_report_to_hp_search", "pruning a trial on all ranks"),
    # We call these, stand in for them, or look for a subclass's own.
    _trainers("_get_output_dir", _SAVES),
    _trainers("_save_rng_state", _SAVES),
    _trainers("_save_scaler", _SAVES),
    _trainers("_issue_warnings_after_load", _RENAMED),
    _trainers("_prepare_inputs", _LOSS),
    # We read or set these.
    _trainers("model_accepts_loss_kwargs", _LOSS, By.BUILT, set_on="trainer"),
    _trainers("_train_batch_size", "the count of rows in a step", By.BUILT, set_on="trainer"),
    _trainers("_tr_loss", "stopping on NaN", By.START, set_on="trainer"),
    _trainers("_total_loss_scalar", _RESUME, By.START, set_on="trainer"),
    _trainers("_globalstep_last_logged", _RESUME, By.START, set_on="trainer"),
    _trainers("current_gradient_accumulation_steps", _LOSS, By.STEP, set_on="trainer"),
    Name(_ACCELERATOR, "_is_accelerate_prepared", "DDP after evaluate()", By.START, "plain model"),
    Name(_ACCELERATOR, "_original_forward", "a teacher's autocast", By.START, "autocast model"),
)
OF_ACCELERATORS = (
    Name(_ACCELERATOR, "_models", "the dtype of trained weights", By.BUILT, "accelerator"),
    Name(_ACCELERATOR, "_optimizers", "training weights that moved", By.BUILT, "accelerator"),
    Name(_ACCELERATOR, "_save_model_state_pre_hook", _SAVES, By.BUILT, "accelerator"),
)
# For both, on the HPU.
OF_THE_CARD = (
    Name("accelerate.data_loader", "send_to_device", "counting labels on the host", is_minor=True),
    Name(_MODEL, "_set_gradient_checkpointing", "a router's gradient in recomputed layers"),
    Name(_MODEL, "_keep_in_fp32_modules_strict", "the layers that must stay in fp32"),
    Name(_MODEL, "loss_function", "the chunked loss", is_minor=True),
    Name("transformers.masking_utils", "is_tracing", "masks without a read", is_minor=True),
    Name("transformers.integrations.moe", "_default_apply_gate", "fast experts", is_minor=True),
    Name(
        "transformers.configuration_utils:PreTrainedConfig",
        "_experts_implementation",
        "fast experts",
        is_minor=True,
    ),
    Name(
        "transformers.utils.output_capturing",
        "maybe_install_capturing_hooks",
        "whole graphs with a router's loss",
        is_minor=True,
    ),
)
OF_ADAPTERS = (
    Name("peft.peft_model:PeftModel", "peft_config", "an adapter's resume under FSDP"),
    Name("peft.peft_model:PeftModel", "active_peft_config", "generating with a learnt prompt"),
    Name("peft.tuners.lora:LoraLayer", "base_layer", "a reference's dtypes", By.BUILT, "layer"),
)
_LOOP = {"_inner_training_loop", "_run_epoch"}
CALLED = tuple(one.name for one in OF_TRAINERS if one.by and not one.set_on)


def require(names: Iterable[Name]) -> list[str]:
    """That the classes and modules have theirs. Returns what to tell the user."""
    return _verdict([one for one in names if not (one.set_on or _exists(one))], "has no")


def require_set(names: Iterable[Name], by: By, objects: Mapping[str, Any]) -> list[str]:
    """That a run's objects have theirs by now. One that is None is not in this run."""
    due = ((one, objects.get(one.set_on)) for one in names if one.by is by and one.set_on)
    unset = [one for one, held in due if held is not None and not hasattr(held, one.name)]
    return _verdict(unset, "does not set")


def not_called(by: By, called: Collection[str]) -> list[Name]:
    """A name can stay, and no longer be called."""
    due = (one for one in OF_TRAINERS if one.by is by and not one.set_on)
    return [one for one in due if one.name not in called and _exists(one)]


def for_a_model(model: Any, on_hpu: bool) -> list[str]:
    """Returns what to tell the user."""
    notices = require(OF_THE_CARD) if on_hpu else []
    if model is not None and (peft := sys.modules.get("peft")):
        parts = list(model.modules())
        if any(isinstance(part, peft.PeftModel) for part in parts):
            layers = (part for part in parts if isinstance(part, peft.tuners.lora.LoraLayer))
            notices += require(OF_ADAPTERS)
            notices += require_set(OF_ADAPTERS, By.BUILT, {"layer": next(layers, None)})
    return notices


def _exists(one: Name) -> bool:
    with contextlib.suppress(ImportError, AttributeError):
        return hasattr(pkgutil.resolve_name(one.owner), one.name)
    return False


def _verdict(missing: list[Name], verb: str) -> list[str]:
    sentences = []
    for package in dict.fromkeys(one.package for one in missing):
        (library, tested), release = TESTED[package], sys.modules[package].__version__
        names = ", ".join(f"{one} (for {one.lost})" for one in missing if one.package == package)
        sentences.append(
            f"{library} {release} {verb} {names}. The newest release that we tested is {tested}: "
            f"run `pip install '{package}=={tested}.*'`, or upgrade optimum-gaudi-ext."
        )
    if not all(one.is_minor for one in missing):
        raise GaudiError(" ".join(sentences))
    return [f"{' '.join(sentences)} The run goes on without that."] if missing else []


class Facts(NamedTuple):
    """Of a trainer, at one moment."""

    called: Collection[str]
    overridden: set[str]  # What its subclasses define.
    objects: Mapping[str, Any]
    uses_deepspeed: bool


class RunCheck(TrainerCallback):
    """Checks a trainer at each moment of a run. Callbacks are public, so these calls do come."""

    writes_no_files = True

    def __init__(
        self, facts: Callable[[], Facts], report: Callable[[list[str]], None], resumes: bool = False
    ) -> None:
        self._facts, self._report = facts, report
        self._left = set(By) if resumes else set(By) - {By.RESUME}

    def at(self, by: By, more: Iterable[Name] = ()) -> None:
        if by not in self._left:
            return
        self._left.remove(by)
        called, overridden, objects, uses_deepspeed = self._facts()
        due = (one for one in not_called(by, called) if one.with_deepspeed or not uses_deepspeed)
        skipped = [one for one in due if not overridden & {*one.callers}]
        if skipped and overridden & _LOOP:
            self._left.clear()
            notice = (
                f"This trainer's own code does not call {', '.join(map(str, skipped))}. So it may "
                "resume by its step alone, and not stop on NaN or SIGTERM, as on the stock Trainer."
            )
            self._report([notice])
            return
        self._report(_verdict(skipped, f"has not, by {by.value}, called"))
        if by is By.BUILT or not overridden & _LOOP:
            self._report(require_set((*OF_TRAINERS, *more), by, objects))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.at(By.START)
        self.at(By.RESUME)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.at(By.STEP if By.STEP in self._left else By.NEXT_STEP)

    def on_save(self, *_: Any, **__: Any) -> None:
        self.at(By.SAVE)
