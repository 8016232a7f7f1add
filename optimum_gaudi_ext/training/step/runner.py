"""Graph cuts, HPU graphs, attention settings, compiling and fp8, around one step."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.modeling import attention, compiling, fp8, introspection, standing
from optimum_gaudi_ext.modeling.chunked_loss import logits_unneeded
from optimum_gaudi_ext.modeling.generation import has_static_generation
from optimum_gaudi_ext.modeling.own_code import any_is_own
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.plan import Plan
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION, SpeedFlags
from optimum_gaudi_ext.runtime import card, switches
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.runtime.graphs import Graphs
from optimum_gaudi_ext.training.step.right_padding import RightPaddedMasks


class StepRunner(TrainerCallback):
    """`model` is the trainer's own, and `wrapped` that under DDP or `torch.compile`."""

    def __init__(self, args: Any, plan: Plan, flags: SpeedFlags, config: GaudiConfig) -> None:
        self._args, self._plan = args, plan
        self._fp8 = fp8.Fp8Autocast() if plan.uses_fp8 else None
        self.masks = RightPaddedMasks()
        self.has_stepped = self._failed_to_compile = False
        self._run_for_its_loss: Any = None
        self.start(flags, config, has_new_model=True)

    def start(self, flags: SpeedFlags, config: GaudiConfig, has_new_model: bool) -> None:
        """Call this before each run."""
        self._flags, self._config, self.micro_batch = flags, config, 0
        self._attention = attention.KernelSettings.of(self._args.flash_attention_recompute, flags)
        self._training_graphs = self._graphs("use_hpu_graphs_for_training")
        if has_new_model:  # Or they would keep the last trial's on the card.
            self._inference_graphs = self._graphs("use_hpu_graphs_for_inference")

    def _graphs(self, flag: str) -> Graphs | None:
        options = (self._flags.max_hpu_graphs, self._flags.disable_tensor_cache_hpu_graphs)
        wanted = getattr(self._flags, flag)
        return Graphs(flag, *options, attention.current_settings) if wanted else None

    @property
    def callbacks(self) -> list[TrainerCallback]:
        wanted = {
            self: self._plan.mode == "lazy",
            self.masks: self._flags.flash_attention_causal_mask,
        }
        return [callback for callback, is_wanted in wanted.items() if is_wanted]

    def cut_graph(self, *_: Any, **__: Any) -> None:
        if self._plan.mode == "lazy":
            card.mark_step()

    # In evaluation the gathered results grow, and would make each next forward pass a new graph.
    on_optimizer_step = on_prediction_step = cut_graph

    def as_it_ran(self, plan: Plan) -> tuple[Plan, list[str]]:
        """The plan, revised for what failed to compile or stood down, and what to tell the user."""
        if plan.device != "hpu":
            return plan, []
        if compiling.is_on(plan):
            compiling.agree(CpuGroup())
        revised, notices = compiling.after_step(plan)
        self._failed_to_compile |= revised.mode != plan.mode
        return standing.as_it_ran(revised), notices

    def count_labels(self, batches: list[Any], count: Callable[[list[Any]], Any]) -> Any:
        """One graph over all micro-batches would be new for each mix of their lengths."""
        if self._plan.mode != "lazy" or self._args.gradient_accumulation_steps == 1:
            return count(batches)
        total = None
        for batch in batches:
            if (labels := count([batch])) is None:
                return None
            total = labels if total is None else total + labels
            card.mark_step()
        return total

    @contextmanager
    def training(self, model: Any, step: int, updates: bool) -> Iterator[None]:
        """Around the forward and backward pass of a micro-batch."""
        with ExitStack() as stack:
            if self._flags.compile_from_sec_iteration and not (self.has_stepped or step):
                stack.enter_context(switches.uncompiled())
            elif self._flags.use_compiled_autograd and not self._failed_to_compile:
                backend, dynamic = self._plan.compile_backend, self._flags.compile_dynamic
                stack.enter_context(switches.compiled_autograd(backend, dynamic))
            if self._fp8 and not self.micro_batch:
                fp8.mark_recomputed_layers(model)
            self._run_in(stack, model, training=True)
            yield
        self.has_stepped = True
        self.micro_batch = 0 if updates else self.micro_batch + 1
        self.cut_graph()

    @contextmanager
    def evaluating(self, model: Any, generates: bool) -> Iterator[None]:
        """Around the evaluation of a batch."""
        with ExitStack() as stack:
            if generates and self._plan.mode == "lazy":
                # Both sides: the tokens so far grow, and must stay out of the model's graph.
                inner = introspection.stock_model(model)
                called = model if inner is None else inner
                stack.enter_context(called.register_forward_pre_hook(self.cut_graph))
                stack.enter_context(called.register_forward_hook(self.cut_graph))
            self._run_in(stack, model, training=False)
            yield
        self.cut_graph()

    @contextmanager
    def masked(
        self, model: Any, wrapped: Any, inputs: Any, adds_mask: bool = True, looks: bool = False
    ) -> Iterator[Any]:
        """Within either, once the batch is final. Yields the batch to use.

        If it `looks`, a batch that is padded on the right gets no dense mask, flag or not.
        """
        batch = self._with_mask(model, inputs) if adds_mask else inputs
        if compiling.is_on(self._plan):
            compiling.settle_problem_type(model, batch)
        if not (looks or self.masks.knows_any):
            yield batch
            return
        # The user's hook may change the mask below a wrapper, where we would not see it.
        is_final = wrapped is model or not any_is_own(model._forward_pre_hooks.values())
        with ExitStack() as stack:
            if self._args.context_parallel_size > 1:
                # The model gets slices of the mask, but no loss of the user's own comes between.
                settings = replace(self._attention, right_padded=self.masks.has(batch))
                stack.enter_context(attention.kernel_settings(settings))
            elif is_final and introspection.stock_model(model) is not None:
                stack.enter_context(self.masks.used_by(wrapped, looks))
            stack.callback(self.masks.forget, batch)
            yield batch

    def loss_alone(self, wrapped: Any, is_so: bool) -> AbstractContextManager[None]:
        """Around a step that uses nothing of the model's output but its loss."""
        is_so = is_so and self._plan.device == "hpu" and not self._args.label_smoothing_factor
        return swapped(self, "_run_for_its_loss", wrapped if is_so else None)

    @contextmanager
    def forward(self, model: Any) -> Iterator[None]:
        """Around the forward pass alone."""
        training = model.training and torch.is_grad_enabled()
        with ExitStack() as stack:
            if training and self._flags.pipelining_fwd_bwd:
                stack.callback(card.mark_step)
            if training and self._training_graphs:
                accumulates = self._args.gradient_accumulation_steps > 1
                graphs = self._training_graphs.for_training(model, accumulates, self.micro_batch)
                stack.enter_context(graphs)
            elif not torch.is_grad_enabled() and self._inference_graphs:
                stack.enter_context(self._inference_graphs.for_inference(model))
            elif (wrapped := self._run_for_its_loss) is not None:
                cuts_graphs = self._plan.mode == "lazy"
                stack.enter_context(logits_unneeded(model, wrapped, cuts_graphs))
            yield

    def _run_in(self, stack: ExitStack, model: Any, training: bool) -> None:
        if self._attention != attention.current_settings():
            stack.enter_context(attention.kernel_settings(self._attention))
        inner = introspection.stock_model(model)
        if self._inference_graphs and has_static_generation(inner):
            replaying = functools.partial(inner.generate, hpu_graphs=True)
            stack.enter_context(swapped(inner, "generate", replaying))
        if self._failed_to_compile:
            stack.enter_context(switches.uncompiled())
        if compiling.is_on(self._plan) and hasattr(inner, "generate"):
            # An engine compiles in place, and each new token would be a new shape.
            uncompiled = switches.uncompiled()(inner.generate)
            stack.enter_context(swapped(inner, "generate", uncompiled))
        if self._plan.device == "hpu" and self._config.use_dynamic_shapes:
            stack.enter_context(card.dynamic_shapes())
        if self._fp8:
            stack.enter_context(self._fp8(training))

    def _with_mask(self, model: Any, inputs: Any) -> Any:
        """With no mask, a decoder reads from the device to look for packed sequences."""
        if self._flags.attn_implementation != FUSED_ATTENTION:
            return inputs
        keys = inputs.keys() if isinstance(inputs, Mapping) else set()
        if keys & {"input_ids", "attention_mask", "position_ids"} != {"input_ids"}:
            return inputs
        inner = introspection.stock_model(model)
        if not (
            introspection.is_causal_language_model(inner)
            and introspection.takes_attention_mask(inner)
        ):
            return inputs
        batch = {**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])}
        self.masks.add(batch)
        return batch
