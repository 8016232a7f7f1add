"""One training or evaluation step: graph cuts, HPU graphs, attention settings, compiling, fp8."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.runtime import card, switches
from optimum_gaudi_ext.runtime.graphs import Graphs
from optimum_gaudi_ext.training.attention import KernelSettings, kernel_settings
from optimum_gaudi_ext.training.callbacks import CutGraphs, KeepGradients, ShapeWatch
from optimum_gaudi_ext.training.evaluation_results import (
    JoinAtTheEnd,
    can_join_at_the_end,
    no_padding_across_one_process,
)
from optimum_gaudi_ext.training.figures import FiguresMixin
from optimum_gaudi_ext.training.fp8 import fp8_runner
from optimum_gaudi_ext.training.models import (
    is_causal_language_model,
    stock_model,
    takes_attention_mask,
)


class StepMixin(FiguresMixin):
    def _set_up_steps(self) -> None:
        on_hpu = self.gaudi_plan.device == "hpu"
        self._shape_watch = ShapeWatch(self.args.shape_buckets) if on_hpu else None
        self._fp8 = fp8_runner() if self._uses_fp8 else None
        self._start_steps_anew()
        self._inference_graphs = self._graphs("use_hpu_graphs_for_inference")
        self._has_stepped = False
        if self.gaudi_plan.mode == "lazy":
            self.add_callback(CutGraphs())
        if self._training_graphs:
            self.add_callback(KeepGradients())

    def _start_steps_anew(self) -> None:
        """Each `train()` frees the gradients that the graphs of the last one wrote to."""
        self._training_graphs = self._graphs("use_hpu_graphs_for_training")
        self._micro_batch = 0

    def _graphs(self, flag: str) -> Graphs | None:
        if not getattr(self._speed, flag):
            return None
        return Graphs(flag, self._speed.max_hpu_graphs, self._speed.disable_tensor_cache_hpu_graphs)

    def training_step(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        if self._shape_watch:
            self._shape_watch.see(inputs)
        batch = self._with_mask(inputs)
        step = functools.partial(super().training_step, model, batch, *positional, **keywords)
        right_padded = self._speed.flash_attention_causal_mask or batch is not inputs
        with ExitStack() as stack:
            is_first = not (self._has_stepped or self.state.global_step)
            if self._speed.compile_from_sec_iteration and is_first:
                stack.enter_context(switches.uncompiled())
            elif self._speed.use_compiled_autograd:
                backend, dynamic = self.gaudi_plan.compile_backend, self._speed.compile_dynamic
                stack.enter_context(switches.compiled_autograd(backend, dynamic))
            loss = self._run(step, training=True, right_padded=right_padded)
        self._has_stepped = True
        self._micro_batch = 0 if self.accelerator.sync_gradients else self._micro_batch + 1
        self._count_batch(inputs)
        self._cut_graph()
        return loss

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        self.gather_function = self._evaluation_gather()
        with ExitStack() as stack:
            if self.gaudi_plan.device == "hpu":
                stack.enter_context(no_padding_across_one_process(self.accelerator))
                if can_join_at_the_end(self.args, dataloader):
                    self.gather_function = joiner = JoinAtTheEnd(self.gather_function, dataloader)
                    self.add_callback(joiner)
                    stack.callback(self.remove_callback, joiner)
            stack.callback(setattr, self, "gather_function", self.accelerator.gather_for_metrics)
            return super().evaluation_loop(dataloader, *positional, **keywords)

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        batch = inputs if self._generates else self._with_mask(inputs)
        step = functools.partial(super().prediction_step, model, batch, *positional, **keywords)
        outputs = self._run(step, training=False, right_padded=batch is not inputs)
        self._cut_graph()
        return outputs

    def _run(self, step: Callable[[], Any], training: bool, right_padded: bool) -> Any:
        speed = self._speed
        settings = KernelSettings(
            speed.flash_attention_recompute, speed.flash_attention_fast_softmax, right_padded
        )
        with ExitStack() as stack:
            stack.enter_context(kernel_settings(settings))
            if self.gaudi_plan.device == "hpu" and self.gaudi_config.use_dynamic_shapes:
                stack.enter_context(card.dynamic_shapes())
            return self._fp8.train(training)(step) if self._fp8 else step()

    def compute_loss_context_manager(self) -> ExitStack:
        """The stock steps enter this around the forward pass, a subclass's `compute_loss` too."""
        stack = super().compute_loss_context_manager()
        training = self.model is not None and self.model.training and torch.is_grad_enabled()
        if training and self._speed.pipelining_fwd_bwd:
            stack.callback(card.mark_step)
        if training and self._training_graphs:
            accumulates = self.args.gradient_accumulation_steps > 1
            graphs = self._training_graphs.for_training(self.model, accumulates, self._micro_batch)
            stack.enter_context(graphs)
        elif not torch.is_grad_enabled() and self._inference_graphs:
            stack.enter_context(self._inference_graphs.for_inference(self.model))
        return stack

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """One graph over all micro-batches would be new for each mix of their lengths."""
        if self.gaudi_plan.mode != "lazy" or self.args.gradient_accumulation_steps == 1:
            return super()._get_num_items_in_batch(batch_samples, device)
        total = None
        for batch in batch_samples:
            if (count := super()._get_num_items_in_batch([batch], device)) is None:
                return None
            total = count if total is None else total + count
            card.mark_step()
        return total

    def _with_mask(self, inputs: Any) -> Any:
        """With no mask, a decoder reads from the device to look for packed sequences."""
        if (
            self._speed.attn_implementation != FUSED_ATTENTION
            or not isinstance(inputs, Mapping)
            or "input_ids" not in inputs
            or "attention_mask" in inputs
            or "position_ids" in inputs
        ):
            return inputs
        model = self.model and stock_model(self.model)
        if not model or not is_causal_language_model(model) or not takes_attention_mask(model):
            return inputs
        return {**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])}

    def _cut_graph(self) -> None:
        if self.gaudi_plan.mode == "lazy":
            card.mark_step()
