"""`GaudiAccelerator`: Accelerate's class, on the same plan as the trainer."""

import functools
import inspect
import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch.utils.data import DataLoader, SequentialSampler

from optimum_gaudi_ext.checkpoints.accelerator_states import SafeStates
from optimum_gaudi_ext.checkpoints.generators import sampler_of
from optimum_gaudi_ext.integrations.deepspeed import await_gathers_on_the_cpu
from optimum_gaudi_ext.modeling import (
    chunked_loss,
    compiling,
    loop_hooks,
    standing,
    twins,
)
from optimum_gaudi_ext.modeling.fp8 import Recipe
from optimum_gaudi_ext.modeling.prepare import check_replacement_names, prepare_model
from optimum_gaudi_ext.modeling.weights import TiedWeights, widen_trainable
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.runtime import card, launcher, moves
from optimum_gaudi_ext.training import upstream
from optimum_gaudi_ext.training.batches.buckets import NO_EFFECT, ShapeBuckets
from optimum_gaudi_ext.training.distributed import engines
from optimum_gaudi_ext.training.flags.accelerator_options import plan_accelerator
from optimum_gaudi_ext.training.optimizer import FusedOptimizer, match_torch_adamw

_SHARDING = (DistributedType.DEEPSPEED, DistributedType.FSDP)


class GaudiAccelerator(SafeStates, Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, which also picks the Gaudi's mode and cuts its lazy graphs.

    Make it before the model, and before anything else that looks for a device. `gaudi_config` is
    a `GaudiConfig`, or the file, folder or Hub name of one.
    """

    gaudi_plan: Plan
    gaudi_config: GaudiConfig
    te_recipe_handler: Any

    def __init__(
        self,
        *positional: Any,
        use_habana: bool | None = None,
        use_lazy_mode: bool | None = None,
        torch_compile: bool = False,
        pure_bf16: bool = False,
        skip_replacements: Sequence[str] = (),
        gaudi_config: GaudiConfig | str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        check_replacement_names(skip_replacements)
        self._skipped, self._mark = skip_replacements, object()
        given = inspect.signature(super().__init__).bind(*positional, **keywords).arguments
        self.gaudi_plan, self.gaudi_config, planned = plan_accelerator(
            given, use_habana, use_lazy_mode, torch_compile, pure_bf16, gaudi_config
        )
        launcher.meet_on_this_machine()
        super().__init__(**{**given, **planned})
        upstream.require_set(upstream.OF_ACCELERATORS, upstream.By.BUILT, {"accelerator": self})
        if (self.gaudi_plan.device == "hpu") != (self.device.type == "hpu"):
            raise GaudiError(
                f"This accelerator is planned for {self.gaudi_plan.device}, but Accelerate's state "
                f"is on {self.device}. Make it before any other Accelerator or PartialState."
            )
        await_gathers_on_the_cpu(self.deepspeed_plugin, self.device)
        launcher.require_one_job(self.num_processes, "cpu=True")
        self._optimizing = FusedOptimizer()
        if self._on_hpu and (recipe := self.te_recipe_handler):
            self.te_recipe_handler = Recipe(
                **{f.name: getattr(recipe, f.name) for f in fields(Recipe)}
            )
        self._must_agree, self._said = compiling.is_on(self.gaudi_plan), set[str]()
        if compiling.is_on(self.gaudi_plan):
            compiling.configure()
            report(engines.choose_regions(self))
        if self._on_hpu and self.gaudi_config.use_dynamic_shapes:
            card.enable_dynamic_shapes()

    @functools.cached_property
    def _cpu_group(self) -> CpuGroup:  # type: ignore[override]
        """Every rank must make it, and one rank alone may make an accelerator to learn its rank."""
        return CpuGroup(getattr(self.init_handler, "timeout", None))

    @property
    def _on_hpu(self) -> bool:
        return self.gaudi_plan.device == "hpu"

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        # Under DeepSpeed and FSDP 2 the parent does not call `prepare_model`.
        networks = [model for model in objects if isinstance(model, torch.nn.Module)]
        for model in networks:
            report(upstream.for_a_model(model, self._on_hpu))
            self._ready_model(model)
            if self.distributed_type in _SHARDING:
                engines.cast_weights(model, self.gaudi_plan, self)
                engines.allow_checkpointing(model, self)
        prepared = super().prepare(*objects, device_placement=device_placement)
        for model in networks if self._on_hpu else ():
            engines.reduce_by_sum(model)
        for given, made in zip(objects, prepared if len(objects) != 1 else [prepared], strict=True):
            if isinstance(given, torch.nn.Module):
                self._hook(given, made)
        return prepared

    def prepare_model(
        self, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        self._ready_model(model)
        if not evaluation_mode:
            engines.cast_weights(model, self.gaudi_plan, self)
        twins.cast_alike([*self._models, model], self.gaudi_plan)
        places = self.device_placement if device_placement is None else device_placement
        if self.gaudi_plan.mode == "lazy" and places and self.distributed_type not in _SHARDING:
            self._move(model)
        wrapped = super().prepare_model(model, device_placement, evaluation_mode)
        self._hook(model, wrapped)
        return wrapped

    def _hook(self, model: torch.nn.Module, wrapped: torch.nn.Module) -> None:
        """What a trainer does around each forward pass."""
        if compiling.is_on(self.gaudi_plan):
            loop_hooks.catch_failures(wrapped, self._follow_the_run)
        if compiling.is_on(self.gaudi_plan) and self.state.dynamo_plugin.use_regional_compilation:
            loop_hooks.keep_blocks_alike(wrapped, model)
        if self._on_hpu:
            loop_hooks.keep_records_apart(wrapped, self.distributed_type in _SHARDING)
        if not self._on_hpu or not chunked_loss.is_applied_within(model):
            return
        zero3 = getattr(self.deepspeed_plugin, "zero_stage", None) == 3
        why = chunked_loss.obstacle(model, may_be_read=True)
        if zero3 or self.distributed_type == DistributedType.FSDP:
            why = "the head is sharded, and a loop may read the logits at any time"
        self.gaudi_plan = standing.with_obstacle(self.gaudi_plan, chunked_loss.NAME, why)
        if not why:
            loop_hooks.defer_logits(wrapped)

    def _ready_model(self, model: torch.nn.Module) -> None:
        _ = self._cpu_group  # All ranks are here.
        if not self._on_hpu or vars(model).get("_gaudi_readied_by") is self._mark:
            return
        vars(model)["_gaudi_readied_by"] = self._mark  # Another accelerator may skip others.
        self.gaudi_plan, notices = prepare_model(model, self.gaudi_plan, skipped=self._skipped)
        report(notices)
        if self.gaudi_plan.mode == "lazy":
            loop_hooks.cut_after_inference(model)

    def _move(self, model: torch.nn.Module) -> None:
        ties = TiedWeights(model)
        moves.note_places(model)
        model.to(self.device)
        ties.restore()
        for optimizer in self._optimizers:
            moves.follow_moves(optimizer)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if self.gaudi_plan.mode == "lazy" and not hasattr(optimizer, "_is_accelerate_prepared"):
            moves.follow_moves(optimizer)
            optimizer.register_step_post_hook(_cut_after_step)
        return super().prepare_optimizer(optimizer, device_placement)

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        super().backward(loss, **keywords)
        if self.distributed_type not in _SHARDING:  # The loop may have unfrozen some.
            groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
            trained = {id(weight) for group in groups for weight in group["params"]}
            for model in self._models:
                if any(id(weight) in trained for weight in model.parameters()):
                    widen_trainable(model, self.gaudi_plan, self._optimizers)
        if self.gaudi_plan.mode == "lazy":
            card.mark_step()
        if self._must_agree:  # Later, a loop's ranks need not make equally many backward passes.
            self._must_agree = False
            compiling.agree(self._cpu_group)
        self._follow_the_run()

    def _follow_the_run(self) -> None:
        plan, notices = compiling.after_step(self.gaudi_plan)
        if plan.mode != self.gaudi_plan.mode:
            compiling.stop()
        self.gaudi_plan = standing.as_it_ran(plan)
        report([notice for notice in notices if notice not in self._said])
        self._said.update(notices)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        weights = [parameters] if torch.is_tensor(parameters) else list(parameters)
        if self.gaudi_plan.fused_clip_norm and norm_type == 2 and max_norm < float("inf"):
            norm = self._optimizing.clip(weights, max_norm)
            if norm is not None:
                return norm
        return super().clip_grad_norm_(weights, max_norm, norm_type)

    def adamw(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> torch.optim.Optimizer:
        """`torch.optim.AdamW`, or the SDK's fused one where the plan has it. Then `prepare` it."""
        fused = self.gaudi_plan.fused_adam
        make: Any = card.fused_adamw_class() if fused else torch.optim.AdamW
        optimizer: torch.optim.Optimizer = make(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )
        if fused:
            match_torch_adamw(optimizer)
        return optimizer

    def use_shape_buckets(
        self, loader: DataLoader[Any], model: torch.nn.Module, buckets: int = 4
    ) -> None:
        """Have `loader` pad its batches for `model` to at most this many lengths."""
        if type(buckets) is not int or buckets < 1:
            raise GaudiError(f"buckets must be a whole number, 1 or more, not {buckets!r}.")
        plain, model = getattr(loader, "base_dataloader", loader), self.unwrap_model(model)
        size = plain.batch_size or getattr(plain.batch_sampler, "batch_size", None)
        if size is None:
            raise GaudiError(
                "Shape buckets need a loader that has a batch size. Pad in your collator."
            )
        if ShapeBuckets(autocast=hasattr(model, "_original_forward")).pad(
            plain,
            model,
            buckets,
            shuffled=not isinstance(sampler_of(plain), SequentialSampler),
            checks=self.distributed_type not in _SHARDING,
        ):
            if compiling.is_on(self.gaudi_plan):
                compiling.keep_shapes_static(buckets)
        else:
            report([f"use_shape_buckets has no effect: it {NO_EFFECT}. Drop the call."])


def _cut_after_step(*_: Any) -> None:
    card.mark_step()
