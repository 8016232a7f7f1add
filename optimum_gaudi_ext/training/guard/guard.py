"""Ends a run in good order: on SIGTERM, and on a loss or gradient that is not finite."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.checkpoints.manager import CheckpointManager
from optimum_gaudi_ext.checkpoints.progress import CONTROL_FLAGS
from optimum_gaudi_ext.checkpoints.record import Logs
from optimum_gaudi_ext.checkpoints.termination import EXIT_STATUS, Termination
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training.guard.finite import (
    GradientNorms,
    drop_gradients,
    weights_are_finite,
)


class NotFiniteError(GaudiError):
    def __init__(self, finding: str, advice: str = "") -> None:
        super().__init__(f"{finding} {advice}".strip())
        self.finding = finding


class LossSums(NamedTuple):
    unlogged: torch.Tensor
    logged: float
    logged_step: int


class Guard(TrainerCallback):
    """It checks what the loop reads anyway, and the rest before each save."""

    writes_no_files = True
    _sums: Callable[[], LossSums]  # Only during a run, so that `del trainer` frees the card.

    def __init__(self, args: Any, checkpoints: CheckpointManager) -> None:
        self._args, self._checkpoints = args, checkpoints
        self.termination = Termination()
        self.is_on = False
        self._norms = GradientNorms()
        self._rate: float | None = None
        self._open_step: dict[str, Any] = {}  # The norm and the rate of a step that has not ended.
        self.due: dict[str, bool] | None = None  # What the resumed checkpoint's step left to do.

    @contextmanager
    def running(
        self, handler: Any, sums: Callable[[], LossSums], scales_loss: bool
    ) -> Iterator[None]:
        """It is on from `start`, which a subclass's own loop may never reach."""
        self._drops = self._args.continue_on_nan and not (scales_loss or self._args.deepspeed)
        handler.add_callback(self)
        try:
            with swapped(self, "_sums", sums):
                yield
        finally:
            self.is_on = False
            handler.pop_callback(self)

    def on_pre_optimizer_step(self, *_: Any, model: Any = None, **__: Any) -> None:
        if self._drops:
            drop_gradients(model)

    def on_optimizer_step(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        self._open_step["rate"] = optimizer.param_groups[0]["lr"]  # The scheduler moves on next.

    def start(self, state: Any) -> None:
        self.is_on, self._state = True, state
        self._checked_step = self._ended_step = self._checked_log = state.global_step
        self._norms, self._rate, self.due = GradientNorms(state.global_step), None, None
        self._logged_loss = 0.0

    def load_logs(self, logs: Logs) -> None:
        norm, self._rate = logs.last_step
        self._norms = GradientNorms(self._checked_step, norm)
        self._checked_log, self.due = logs.logged_step, logs.due

    def note_norm(self, norm: Any) -> Any:
        self._open_step = {"norm": norm}
        return norm

    def note_log(self, logs: dict[str, float]) -> None:
        """It only takes note, since a subclass may log on one rank alone."""
        if self.is_on and {"loss", "learning_rate"} <= logs.keys():
            self._logged_loss = logs["loss"]
            self._norms.newest(logs.get("grad_norm"))

    def ends_step(self) -> bool:
        """The loop logs, evaluates and saves after each step, and again after each epoch."""
        is_new = self._state.global_step > self._ended_step
        if is_new:
            self._ended_step, self._open_step = self._state.global_step, {}
        return bool(is_new)

    def after_step(self, norm: Any, rate: Any, overflowed: bool, logs: bool) -> tuple[Any, Any]:
        """Returns the norm and the rate to log, which a resumed run has from its checkpoint."""
        self._norms.hold(self._state.global_step, norm, overflowed)
        self._rate = self._rate if rate is None else rate
        if logs and norm is None:
            norm = self._norms.newest()
        if self._norms.is_full:
            self._require_finite(self._sums().unlogged.item())
        return norm, self._rate

    def check_log(self) -> None:
        if not self.is_on or (sums := self._sums()).logged_step <= self._checked_log:
            return
        self._checked_log = sums.logged_step
        loss, self._logged_loss = self._logged_loss, 0.0
        if self._args.continue_on_nan:
            sums.unlogged.zero_()  # The loop clears it by subtraction, which keeps a NaN.
        # A bad gradient that was applied shows in the next loss, at no cost to the device.
        self._require_finite(loss, reads_all=self._args.continue_on_nan)

    def before_save(self, model: Any, control: Any, overflowed: bool) -> Logs | None:
        """Returns what the checkpoint is to keep of the logs."""
        if not self.is_on:
            return None
        due = None
        if self._state.global_step > self._ended_step:  # A callback saves in `on_step_end`.
            due = {name: getattr(control, name) for name in CONTROL_FLAGS}
            self._norms.hold(self._state.global_step, self._open_step.get("norm"), overflowed)
            self._rate = float(self._open_step["rate"]) if "rate" in self._open_step else None
        self.check_log()
        unlogged, logged, logged_step = self._sums()
        self._require_finite(loss := unlogged.item(), weights_are_finite(model))
        return Logs(loss, logged, logged_step, (self._norms.newest(), self._rate), due)

    def before_end(self, model: Any) -> None:
        if self._state.global_step > self._checked_step or self._norms.has_unread:
            self._require_finite(self._sums().unlogged.item())
        if self._checkpoints.saved_step != self._state.global_step:
            self._require_finite(0.0, weights_are_finite(model))

    def should_exit(self) -> bool:
        return self._checkpoints.folder.group.any(self.termination.requested)

    def exit(self) -> NoReturn:
        # A launcher ends all ranks once the first one exits.
        self._checkpoints.folder.group.any(False)
        if self._args.process_index == 0:
            saved = self._checkpoints.folder.checkpoint(self._state.global_step)
            print(f"Stopped by SIGTERM. Saved {saved}.", file=sys.stderr)
        raise SystemExit(EXIT_STATUS)

    def _require_finite(
        self, loss: float, weights_finite: bool = True, reads_all: bool = True
    ) -> None:
        last = self._state.global_step
        first = min(self._checked_step + 1, last)
        span = f"step {last}" if first == last else f"steps {first} to {last}"
        self._checked_step, faults = last, []
        if not math.isfinite(loss):
            faults.append(f"the loss is {loss} in {span}")
        if bad := self._norms.take_bad_steps(reads_all or not math.isfinite(loss)):
            faults.append(f"the gradient is NaN or infinite, first at step {bad[0]}")
        if not weights_finite and not faults:
            faults.append(f"the weights are NaN or infinite after {span}")
        if found := next(filter(None, self._checkpoints.folder.group.gather(faults)), None):
            self._stop_or_go_on(f"Training is not finite: {', and '.join(found)}.")

    def _stop_or_go_on(self, finding: str) -> None:
        first_time, good = self._checkpoints.keep_last_good()
        kept = f"The last good checkpoint is {good}, and it is kept."
        kept = kept if good else "No checkpoint was saved before that."
        if not self._args.continue_on_nan:
            raise NotFiniteError(
                finding,
                f"{kept} Check the data, lower --learning_rate, or pass --continue_on_nan to drop "
                "such gradients and go on.",
            )
        notice = f"{finding} Going on, as --continue_on_nan asks. {kept}"
        if first_time and not self._args.gaudi_strict:
            report([notice])
        elif first_time and self._args.should_log:  # As a warning, it would now stop the run.
            logging.getLogger(__name__).warning(notice)
