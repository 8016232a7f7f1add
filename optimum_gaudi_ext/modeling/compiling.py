"""What is compiled on the HPU and with which settings, and what happens when that goes wrong."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import compile_regions, has_compiled_regions
from torch._dynamo import config as dynamo
from torch._functorch import config as autograd

from optimum_gaudi_ext.modeling import untraceable
from optimum_gaudi_ext.modeling.introspection import has_stock_forward, stock_model
from optimum_gaudi_ext.modeling.registry import REPLACEMENTS
from optimum_gaudi_ext.modeling.standing import with_obstacle
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import in_one_line
from optimum_gaudi_ext.planning.plan import Plan

_TORCHS_LIMIT = 8
_LIMIT = 32  # Each model, and each short batch, is a graph for training and one for evaluation.
_DYNAMOS_LOG = logging.getLogger("torch._dynamo.convert_frame")


@dataclass
class _Process:
    """Dynamo's settings and caches are the process's, so these are too."""

    limit: int = _TORCHS_LIMIT  # The last that we set. Any other is the user's.
    failure: str | None = None
    limit_reached: str | None = None
    is_stopped: bool = False


_process = _Process()


def is_on(plan: Plan) -> bool:
    return plan.device == "hpu" and plan.mode == "compile"


def configure(buckets: int = 0, limit: int | None = None) -> None:
    """`limit` is the user's own, of recompilations."""
    if _process.is_stopped:
        torch.compiler.set_stance("default")
    _process.failure, _process.limit_reached, _process.is_stopped = None, None, False
    forget_earlier_models()
    if limit is None:
        _make_room_for(buckets)
    # Or a hook is never called if it comes after the first step, or is on one block of several.
    _set(dynamo, skip_nnmodule_hook_guards=False)
    # Transformers collects a router's logits through hooks, within the recomputed layers.
    _set(dynamo, skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    untraceable.set_aside()
    _set(autograd, force_non_lazy_backward_lowering=True)  # Later, a failure would be too late.
    vars(_DYNAMOS_LOG)["warning"] = _note_trouble  # A handler would hear nothing of a muted log.


def forget_earlier_models() -> None:
    """All share Accelerate's `forward`, and with it a failure's mark and the count of graphs."""
    torch.compiler.reset()


def stop() -> None:
    """For a loop that has given up. Its next compiled call may be anywhere."""
    torch.compiler.set_stance("force_eager")
    _process.is_stopped = True


def catch_failures() -> ExitStack:
    """Until the result is closed, code that fails to compile runs as it is.

    So no rank is left waiting in an exchange, and `after_step` can have them all give up.
    """
    undo = ExitStack()
    undo.callback(setattr, dynamo, "suppress_errors", dynamo.suppress_errors)
    dynamo.suppress_errors = not dynamo.fail_on_recompile_limit_hit
    return undo


def settle_problem_type(model: Any, batch: Any) -> None:
    """A classifier notes this in its config at its first labels, and so would compile again."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    inner = stock_model(model)
    is_classifier = type(inner).__name__.endswith(("SequenceClassification", "ImageClassification"))
    if (
        is_classifier
        and has_stock_forward(inner)
        and torch.is_tensor(labels)
        and inner.config.problem_type is None
    ):
        kind = "single" if labels.dtype in (torch.long, torch.int) else "multi"
        is_regression = inner.config.num_labels == 1
        inner.config.problem_type = (
            "regression" if is_regression else f"{kind}_label_classification"
        )


def keep_shapes_static(buckets: int) -> None:
    """For a model that `torch.compile` may have been given already."""
    dynamo.automatic_dynamic_shapes = False
    _make_room_for(buckets)


def _make_room_for(buckets: int) -> None:
    """An encoder-decoder has that many for its inputs, times that many for its targets."""
    if dynamo.recompile_limit in (_TORCHS_LIMIT, _process.limit):
        limit = max(_LIMIT + 2 * buckets**2, dynamo.recompile_limit)
        _process.limit = dynamo.recompile_limit = limit
        dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, limit)


def _set(settings: Any, **values: bool) -> None:
    for name in filter(lambda name: hasattr(settings, name), values):  # Older releases lack some.
        setattr(settings, name, values[name])


def _note_trouble(message: str, *values: Any, **options: Any) -> None:
    level, error = logging.WARNING, sys.exc_info()[1]
    if message.startswith("torch._dynamo hit config."):
        _process.limit_reached = f"{values[1]} times"
    elif options.get("exc_info") and error is not None:
        _process.failure = _process.failure or in_one_line(error)
        level = logging.INFO  # It comes again for each function within.
    _DYNAMOS_LOG.log(level, message, *values, **options)


def agree(group: CpuGroup) -> None:
    """Each rank calls this, and learns what went wrong on any."""
    found = (_process.failure, _process.limit_reached)
    if group.any(any(found)):
        each = zip(*group.gather(found), strict=True)
        _process.failure, _process.limit_reached = (next(filter(None, one), None) for one in each)


def after_step(plan: Plan) -> tuple[Plan, list[str]]:
    """The plan from here on, and what to tell the user.

    Call it where no backward pass is pending: that must recompute what the forward pass ran.
    """
    if not is_on(plan):
        return plan, []
    failure, limit, _process.limit_reached = _process.failure, _process.limit_reached, None
    if failure:
        notice = (
            f"The model failed to compile ({failure}), so the run goes on in eager mode. "
            "TORCH_LOGS=dynamo shows where. Pass --torch_compile False to start in that mode."
        )
        return _give_up(plan, failure), [notice]
    notice = (
        f"The model was compiled {limit}, which is dynamo's limit, so each further shape runs "
        "uncompiled. Use --shape_buckets, or raise --cache_size_limit. `gaudi-ext rehearse` names "
        "each recompilation's cause."
    )
    return plan, [notice] if limit else []


def _give_up(plan: Plan, failure: str) -> Plan:
    why = f"the model failed to compile ({failure})"
    reasons = dict(plan.reasons) | {"mode": why, "compile_backend": why}
    plan = replace(plan, mode="eager", compile_backend=None, reasons=tuple(reasons.items()))
    for replacement in REPLACEMENTS:
        if replacement.why_not(plan):
            plan = with_obstacle(plan, replacement.name, "the model is not compiled")
    return plan


def for_evaluation(model: Any, plugin: Any) -> Any:
    """The Trainer evaluates the bare model, which is compiled only if an engine did so in place."""
    in_place = any(part._compiled_call_impl for part in model.modules())
    if in_place or has_compiled_regions(model):
        return model
    compile_it = compile_regions if plugin.use_regional_compilation else torch.compile
    return compile_it(model, **plugin.to_kwargs())
