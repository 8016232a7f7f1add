"""One step of the real trainer, on fake tensors on the simulated card."""

import gc
import logging
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import TrainerCallback

from optimum_gaudi_ext.cli.estimate.loss_chunks import repeated_chunks_skipped
from optimum_gaudi_ext.cli.estimate.meter import Meter
from optimum_gaudi_ext.cli.estimate.recurrences import ShortRows, fold_recurrences
from optimum_gaudi_ext.cli.estimate.repeats import skip_repeated_layers
from optimum_gaudi_ext.modeling import fused_experts
from optimum_gaudi_ext.planning.inputs import Mode
from optimum_gaudi_ext.planning.messages import GaudiError, in_one_line
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.trainer import GaudiTrainer


class TraceArguments(GaudiTrainingArguments):
    @property
    def place_model_on_device(self) -> bool:
        return False

    def in_mode(self, mode: Mode) -> "TraceArguments":
        """The model gets that mode's replacements, whichever mode this process's SDK is in."""
        self._gaudi_plan["mode"] = mode
        return self


@dataclass(frozen=True)
class Step:
    """In bytes, and without the weights."""

    passes: Mapping[float, int]  # For each share of the gradients, the most that is alive beside.
    gradients: int
    optimizer: int
    update: int  # What the optimizer needs only while it works.
    evaluation: int
    flops: int

    @property
    def activations(self) -> int:
        return max(*self.passes.values(), self.evaluation)


class _Done(Exception):
    pass


class _Watch(TrainerCallback):
    def __init__(self, meter: Meter, stack: ExitStack, evaluate: Callable[[], object]) -> None:
        self._meter, self._stack, self._evaluate = meter, stack, evaluate

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The trainer would first end its step.
        self._stack.enter_context(self._meter)  # The data loader, before this, needs real numbers.

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        meter = self._meter
        self._passes = {size / meter.gradients: most for size, most in meter.peaks.items()}
        self._before, self._flops = meter.others, meter.flops
        meter.peaks.clear()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        meter = self._meter
        held, update = meter.others, self._most_above(meter.others)
        self._evaluate()
        state = held - self._before
        self.step = Step(
            self._passes, meter.gradients, state, update, self._most_above(held), self._flops
        )
        raise _Done

    def _most_above(self, held: int) -> int:
        most = max([held, *self._meter.peaks.values()])
        self._meter.peaks.clear()
        return most - held


@torch.compiler.set_stance("force_eager")  # type: ignore[untyped-decorator]
def trace(
    skeleton: Any,
    arguments: TraceArguments,
    row: Mapping[str, torch.Tensor],
    short_rows: ShortRows | None = None,
    evaluates_logits: bool = False,
) -> Step:
    """The batches repeat `row`. `skeleton` has fake weights afterwards, in the trainer's dtypes."""

    def evaluate() -> None:
        rows = arguments.per_device_eval_batch_size
        if evaluates_logits or rows > arguments.per_device_train_batch_size:
            sizes = {key: ((rows, *value.shape), value.dtype) for key, value in row.items()}
            batch = {key: torch.zeros(size, dtype=kind) for key, (size, kind) in sizes.items()}
            trainer.prediction_step(trainer.model_wrapped.eval(), batch, not evaluates_logits)

    data: Any = [row] * arguments.per_device_train_batch_size
    trainer, meter = GaudiTrainer(model=skeleton, args=arguments, train_dataset=data), Meter()
    trainer.accelerator.device_placement = False
    meter.place(skeleton)
    fold_recurrences(skeleton, meter, {} if short_rows is None else short_rows)
    skip_repeated_layers(skeleton, meter)
    with ExitStack() as stack:
        stack.enter_context(repeated_chunks_skipped(skeleton, meter))
        # They have been applied only if the job would reach their kernel, as lazy mode does.
        as_if_lazy = SimpleNamespace(loaded_mode=lambda: "lazy")
        stack.enter_context(swapped(fused_experts, "sdk", as_if_lazy))
        trainer.add_callback(watch := _Watch(meter, stack, evaluate))
        stack.callback(gc.enable)
        gc.disable()  # It would take a fifth of the time, and free what it finds by chance.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)  # Torch logs a trace of each operator that fails.
        try:
            with suppress(_Done):
                trainer.train()
        except GaudiError:
            raise
        except Exception as error:
            cause = in_one_line(error)
            raise GaudiError(
                f"This model's step can't be traced without its values ({cause}). Use `gaudi-ext "
                "rehearse --steps 2 train`, with a config of fewer layers."
            ) from error
    return watch.step
