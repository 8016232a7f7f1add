"""One training or evaluation step: graph cuts, HPU graphs, attention settings, compiling, fp8."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from optimum_gaudi_ext.runtime import card, switches
from optimum_gaudi_ext.runtime.graphs import Graphs
from optimum_gaudi_ext.training.attention import KernelSettings, current_settings, kernel_settings
from optimum_gaudi_ext.training.callbacks import CutGraphs, ShapeWatch
from optimum_gaudi_ext.training.evaluation_results import (
    JoinAtTheEnd,
    can_join_at_the_end,
    no_padding_across_one_process,
)
from optimum_gaudi_ext.training.figures import FiguresMixin
from optimum_gaudi_ext.training.fp8 import fp8_runner, mark_recomputed_layers
from optimum_gaudi_ext.training.models import (
    is_causal_language_model,
    stock_model,
    takes_attention_mask,
)
from optimum_gaudi_ext.training.right_padding import RightPaddedMasks


class StepMixin(FiguresMixin):
    def _set_up_steps(self) -> None:
        on_hpu = self.gaudi_plan.device == "hpu"
        self._shape_watch = ShapeWatch(self.args) if on_hpu else None
        self._fp8 = fp8_runner() if self._uses_fp8 else None
        self._start_steps_anew()
        self._inference_graphs = self._graphs("use_hpu_graphs_for_inference")
        self._has_stepped = False
        if self.gaudi_plan.mode == "lazy":
            self.add_callback(CutGraphs())
        key = "decoder_attention_mask" if self._is_encoder_decoder() else "attention_mask"
        self._right_padded = RightPaddedMasks(key)
        if self._speed.flash_attention_causal_mask:
            self.add_callback(self._right_padded)

    def _start_steps_anew(self) -> None:
        self._training_graphs = self._graphs("use_hpu_graphs_for_training")
        self._micro_batch = 0

    def _graphs(self, flag: str) -> Graphs | None:
        if not getattr(self._speed, flag):
            return None
        options = (self._speed.max_hpu_graphs, self._speed.disable_tensor_cache_hpu_graphs)
        return Graphs(flag, *options, current_settings)

    def get_batch_samples(self, *positional: Any, **keywords: Any) -> Any:
        batches, count = super().get_batch_samples(*positional, **keywords)
        self._right_padded.loaded(batches)
        return batches, count

    def training_step(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        if self._shape_watch:
            self._shape_watch.see(inputs)
        batch = self._with_mask(inputs)
        step = functools.partial(super().training_step, model, batch, *positional, **keywords)
        if self._fp8 and not self._micro_batch:
            mark_recomputed_layers(model)
        with ExitStack() as stack:
            is_first = not (self._has_stepped or self.state.global_step)
            if self._speed.compile_from_sec_iteration and is_first:
                stack.enter_context(switches.uncompiled())
            elif self._speed.use_compiled_autograd:
                backend, dynamic = self.gaudi_plan.compile_backend, self._speed.compile_dynamic
                stack.enter_context(switches.compiled_autograd(backend, dynamic))
            loss = self._run(step, model, batch, training=True)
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
        outputs = self._run(step, model, batch, training=False)
        self._cut_graph()
        return outputs

    def _run(self, step: Callable[[], Any], model: Any, batch: Any, training: bool) -> Any:
        speed = self._speed
        # The model gets slices of the mask then, but no loss of the user's own comes between.
        sliced = self.args.context_parallel_size > 1
        settings = KernelSettings(
            speed.flash_attention_recompute,
            speed.flash_attention_fast_softmax,
            sliced and self._right_padded.has(batch),
        )
        with ExitStack() as stack:
            stack.enter_context(kernel_settings(settings))
            if not sliced and stock_model(self.model) is not None:
                stack.enter_context(self._right_padded.used_by(model))
            stack.callback(self._right_padded.forget, batch)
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
        model = stock_model(self.model)
        if model is None or not (is_causal_language_model(model) and takes_attention_mask(model)):
            return inputs
        batch = {**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])}
        self._right_padded.add(batch)
        return batch

    def _cut_graph(self) -> None:
        if self.gaudi_plan.mode == "lazy":
            card.mark_step()
