"""Ends a run in good order: on SIGTERM, and on a loss or gradient that is not finite."""

import contextlib
import logging
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints.termination import EXIT_STATUS, Termination
from optimum_gaudi_ext.training.epoch_ends import DUE, EpochEndsMixin
from optimum_gaudi_ext.training.finite import (
    GradientNorms,
    drop_gradients,
    weights_are_finite,
)


class StoppingMixin(EpochEndsMixin):
    _norms: GradientNorms | None = None
    _rate: float | None = None
    _closed_step = 0  # The newest whose log, evaluation and save have begun.
    _unclosed: dict[str, Any]  # The norm and the rate of the step after it.

    def _set_up_stopping(self) -> None:
        from transformers.trainer_jit_checkpoint import JITCheckpointCallback  # Not in 4.55.

        self._termination, self._unclosed = Termination(), {}
        stock: Any = self.pop_callback(JITCheckpointCallback)  # It would save within a step.
        if stock:
            stock.on_train_end(self.args, self.state, self.control)  # Gives the handler back.

    @contextlib.contextmanager
    def _stoppable(self) -> Iterator[None]:
        if self.args.logging_nan_inf_filter:
            self._planner.report(
                [
                    "--logging_nan_inf_filter is set aside: it would log a NaN as a finite loss. "
                    "To train on past one, pass --continue_on_nan."
                ]
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(swapped(self.args, "logging_nan_inf_filter", False))
            stack.enter_context(swapped(self, "_norms", GradientNorms()))
            stack.enter_context(self._epoch_ends_agreed())
            if self.args.continue_on_nan and not (self.accelerator.scaler or self.args.deepspeed):
                self.add_callback(dropping := _DropGradients())
                stack.callback(self.remove_callback, dropping)
            yield

    def _init_training_state(self, *positional: Any, **keywords: Any) -> tuple[int, int]:
        place = super()._init_training_state(*positional, **keywords)
        self._checked_step = self._closed_step = self.state.global_step
        self._judged_log = self._record["logged_step"] if self._record else self._checked_step
        self._logged_loss = 0.0
        norm, self._rate = self._record["last_step"] if self._record else (None, None)
        self._norms = GradientNorms(self._checked_step, norm)
        return place

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *rest: Any, **keywords: Any
    ) -> None:
        """The parent calls this after each step and each epoch."""
        if self._norms is None or self._folder is None:
            return super()._maybe_log_save_evaluate(
                tr_loss, grad_norm, model, trial, *rest, **keywords
            )
        if self.state.global_step > self._closed_step:
            self._closed_step, self._unclosed = self.state.global_step, {}
            self._meet_after_a_step()
        elif self._are_apart:
            return None
        self._hold(grad_norm)
        # A run that resumes at the end of an epoch logs what its checkpoint's step left.
        if keywords.get("learning_rate") is not None:
            self._rate = keywords["learning_rate"]
        keywords["learning_rate"] = self._rate
        if self.control.should_log and grad_norm is None:
            grad_norm = self._norms.newest()
        if self._norms.is_full:
            self._require_finite(tr_loss.item())
        with self._one_save():
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *rest, **keywords)
        self._check_the_log()
        if self._folder.hosts.any(self._termination.requested):
            self._save_and_exit(model, trial)
        return None

    def _hold(self, grad_norm: Any) -> None:
        assert self._norms is not None
        # Under loss scaling an overflow is routine, and its step is skipped.
        routine = self.accelerator.mixed_precision == "fp16" and self.optimizer.step_was_skipped  # type: ignore[union-attr]
        self._norms.hold(self.state.global_step, grad_norm, routine)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        self._unclosed = {"norm": super()._get_grad_norm(model, grad_norm)}  # type: ignore[no-untyped-call]
        return self._unclosed["norm"]

    def _get_learning_rate(self) -> float:
        rate = super()._get_learning_rate()
        self._unclosed.setdefault("rate", rate)  # The parent asks before the scheduler moves on.
        return rate

    def _run_epoch(self, *positional: Any, **keywords: Any) -> None:
        """A callback that saves in `on_step_end` does so before that step's log and evaluation."""
        if self._progress and self._record and (due := self._record.pop("due", None)):
            vars(self.control).update(due)
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            with self._progress.as_at_the_save():
                self._maybe_log_save_evaluate(self._tr_loss, None, *map(keywords.get, names))
        super()._run_epoch(*positional, **keywords)  # type: ignore[no-untyped-call]

    def _save_and_exit(self, model: Any, trial: Any) -> None:
        assert self._folder is not None
        step = self.state.global_step
        if self._saved_step != step:
            with self._one_save():
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self._folder.hosts.any(False)  # A launcher ends all ranks once the first one exits.
        if self.args.process_index == 0:
            print(f"Stopped by SIGTERM. Saved {self._folder.checkpoint(step)}.", file=sys.stderr)
        raise SystemExit(EXIT_STATUS)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """It only takes note, since a subclass may log on one rank alone."""
        if self._norms and start_time and {"loss", "learning_rate"} <= logs.keys():
            self._logged_loss = logs["loss"]
            self._norms.newest(logs.get("grad_norm"))
        super().log(logs, start_time)

    def _check_the_log(self) -> None:
        if not self._norms or self._globalstep_last_logged <= self._judged_log:
            return
        self._judged_log = self._globalstep_last_logged
        loss, self._logged_loss = self._logged_loss, 0.0
        if self.args.continue_on_nan:
            self._tr_loss.zero_()  # The parent clears it by subtraction, which keeps a NaN.
        # A bad gradient that was applied shows in the next loss, at no cost to the device.
        self._require_finite(loss, reads_all=self.args.continue_on_nan)

    def _evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        self._check_the_log()
        return super()._evaluate(*positional, **keywords)

    def _finalize_training(self, *positional: Any, **keywords: Any) -> Any:
        if self._norms and (self.state.global_step > self._checked_step or self._norms.has_unread):
            self._require_finite(self._tr_loss.item())
        if self._norms and self.model is not None and self._saved_step != self.state.global_step:
            self._require_finite(0.0, weights_are_finite(self.model))
        return super()._finalize_training(*positional, **keywords)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        if self._norms:
            if self.state.global_step > self._closed_step:
                self._hold(self._unclosed.get("norm"))
                self._rate = self._unclosed.get("rate")
            self._check_the_log()
            self._require_finite(self._tr_loss.item(), weights_are_finite(model))
        super()._save_checkpoint(model, trial)

    def _resume_record(self) -> dict[str, Any]:
        last_step = (self._norms.newest(), self._rate) if self._norms else (None, None)
        record = {**super()._resume_record(), "last_step": last_step}
        if self._norms and self.state.global_step > self._closed_step:
            record["due"] = {name: getattr(self.control, name) for name in DUE}
        return record

    def _require_finite(
        self, loss: float, weights_finite: bool = True, reads_all: bool = True
    ) -> None:
        assert self._norms is not None
        assert self._folder is not None
        first, last = min(self._checked_step + 1, self.state.global_step), self.state.global_step
        span = f"step {last}" if first == last else f"steps {first} to {last}"
        self._checked_step, faults = last, []
        if not math.isfinite(loss):
            faults.append(f"the loss is {loss} in {span}")
        if bad := self._norms.take_bad_steps(reads_all or not math.isfinite(loss)):
            faults.append(f"the gradient is NaN or infinite, first at step {bad[0]}")
        if not weights_finite and not faults:
            faults.append(f"the weights are NaN or infinite after {span}")
        if found := next(filter(None, self._folder.hosts.gather(faults)), None):
            self._on_nan(f"Training is not finite: {', and '.join(found)}.")

    def _on_nan(self, finding: str) -> None:
        assert self._folder is not None
        first_time = self._kept_step is None
        if first_time:
            self._kept_step = self._saved_step or 0
        good: Any = self._folder.checkpoint(self._kept_step or 0)
        if self._resumed and not good.exists():
            good = self._resumed
        kept = "No checkpoint was saved before that."
        if self._kept_step:
            kept = f"The last good checkpoint is {good}, and it is kept."
        if not self.args.continue_on_nan:
            raise GaudiError(
                f"{finding} {kept} Check the data, lower --learning_rate, or pass "
                "--continue_on_nan to drop such gradients and go on."
            )
        notice = f"{finding} Going on, as --continue_on_nan asks. {kept}"
        if first_time and not self.args.gaudi_strict:
            self._planner.report_anew([notice])
        elif first_time and self.args.should_log:  # As a warning, it would now stop the run.
            logging.getLogger(__name__).warning(notice)


class _DropGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, model: Any = None, **__: Any) -> None:
        drop_gradients(model)
